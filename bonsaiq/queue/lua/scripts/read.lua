-- A page of a job's log after the event `after`; false if the tenant has no such job.

local jobs, transitions = require('lib.jobs'), require('lib.transitions')
local call, own = redis.call, require('lib.keys').own

return function(args)
  local job = transitions.tenants_job(args.tenant, args.id)
  if not job then
    return false
  end
  local events = {}
  for i, entry in ipairs(call('XRANGE', own('log', job.id), '(' .. args.after, '+', 'COUNT', args.limit)) do
    events[i] = { entry[1], entry[2][2] }
  end
  local final = job.ended and call('HGET', job.key, 'final') or nil
  return { events = events, last = jobs.last_event_id(job), final = final }
end
