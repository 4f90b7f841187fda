-- For a version that will get no worker: fails the jobs for which a client holds a connection open. Others keep
-- waiting. With `withdraw` its name also stops being listed. True while there is more to do.

local fleet, store, transitions = require('lib.fleet'), require('lib.store'), require('lib.transitions')
local call, own = redis.call, require('lib.keys').own

return function(args)
  store.write_even_if_full()
  local fingerprint = args.fingerprint
  if args.withdraw then
    local name = fleet.name_of(fingerprint)
    call('DEL', own('offer', fingerprint))
    if call('HGET', own('latest'), name) == fingerprint then
      call('HDEL', own('latest'), name)
    end
  end
  if fleet.ready_context(fingerprint) then
    return false
  end
  transitions.fail_batch(own('awaited', fingerprint), 'unavailable', args.message)
  return call('EXISTS', own('awaited', fingerprint)) == 1
end
