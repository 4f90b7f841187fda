-- A page of a job's log after the event `after`; false if the tenant has no such job.

local jobs, transitions = require('lib.jobs'), require('lib.transitions')
local call, own = redis.call, require('lib.keys').own

local PAGE_BYTES, PAGE_EVENTS = 65536, 512

return function(args)
  local job = transitions.tenants_job(args.tenant, args.id)
  if not job then
    return false
  end
  -- An event has 50 bytes or, with log-probabilities, a megabyte. So each read is sized by those before it.
  local events, after, bytes, largest, more = {}, args.after, 0, 1, true
  while more and bytes < PAGE_BYTES and #events < PAGE_EVENTS do
    local wanted = math.min(#events + 1, PAGE_EVENTS - #events, math.ceil((PAGE_BYTES - bytes) / largest))
    local entries = call('XRANGE', own('log', job.id), '(' .. after, '+', 'COUNT', wanted)
    more = #entries == wanted
    for _, entry in ipairs(entries) do
      if bytes >= PAGE_BYTES then
        more = true
        break
      end
      local packed = entry[2][2]
      after, bytes, largest = entry[1], bytes + #packed, math.max(largest, #packed)
      events[#events + 1] = { after, packed }
    end
  end
  local last, final = jobs.last_event_id(job), job.ended and call('HGET', job.key, 'final') or nil
  return { events = events, more = more and after ~= last, last = last, final = final }
end
