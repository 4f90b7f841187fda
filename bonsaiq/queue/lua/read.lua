-- A page of a job's log after the event `after`; false if the tenant has no such job.

local job = tenants_job(args.tenant, args.id)
if not job then
  return false
end
local events = {}
for i, entry in ipairs(call('XRANGE', own('log', job.id), '(' .. args.after, '+', 'COUNT', args.limit)) do
  events[i] = { entry[1], entry[2][2] }
end
return { events = events, last = last_event_id(job), final = job.ended and call('HGET', job.key, 'final') or nil }
