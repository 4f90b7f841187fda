-- Of readers given as {job id, last event seen}, the indices of those that should read the log again.

local count, rq = require('lib.store').count, require('lib.keys').rq

return function(args)
  local behind = {}
  for i, reader in ipairs(args.readers) do
    local f = redis.pcall('HMGET', rq('job', reader[1]), 'status', 'tokens', 'event')
    if (f[1] ~= 'queued' and f[1] ~= 'started') or count(f[2]) .. '-' .. count(f[3]) ~= reader[2] then
      behind[#behind + 1] = i - 1
    end
  end
  return behind
end
