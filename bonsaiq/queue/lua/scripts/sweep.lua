-- Upkeep, which every API and worker calls about once a second. It takes no lock, so a caller may die at any point.

local backlog, fleet, jobs = require('lib.backlog'), require('lib.fleet'), require('lib.jobs')
local keys, store = require('lib.keys'), require('lib.store')
local transitions, upkeep = require('lib.transitions'), require('lib.upkeep')
local call, own, now = redis.call, keys.own, store.now

-- How long an API process may be silent before the jobs attached to its connections are cancelled.
local CLIENT_LEASE_S = 30

local function past(key, time)
  return call('ZRANGEBYSCORE', key, '-inf', time, 'LIMIT', 0, store.BATCH)
end

-- After an outage every lease looks lapsed, so a caller reaps only once it has been connected for a whole lease.
local function reap(connected_s)
  local reaped = {}
  for _, name in ipairs(past(own('leases'), now)) do
    local worker = store.record('workers', name)
    if not worker or connected_s >= worker.lease_s then
      transitions.remove_worker(name, true)
      reaped[#reaped + 1] = name
    end
  end
  local client = connected_s >= CLIENT_LEASE_S and past(own('clients'), now - CLIENT_LEASE_S)[1]
  if client then
    transitions.remove_client(client)
  end
  return reaped, client
end

-- A job is due first at its deadline, and again when its result expires.
local function expire_jobs()
  local due = past(own('due'), now)
  for _, member in ipairs(due) do
    local tenant, id = string.match(member, '^(%S+) (.*)$')
    local job = jobs.load(id)
    if not job or job.ended or job.queue.tenant ~= tenant then
      transitions.forget(tenant, id)
    elseif not job.execution and fleet.obstacle(job) then
      transitions.fail(job, 'unavailable',
        'No worker with this version of the model and a large enough context came before the deadline.')
    else
      transitions.fail(job, 'deadline', 'The job did not end before its deadline.')
    end
  end
  return #due == store.BATCH
end

local function end_rests()
  local names = past(own('resting'), now)
  for _, name in ipairs(names) do
    call('ZREM', own('resting'), name)
    backlog.review(keys.queue_named(name))
  end
  return #names == store.BATCH
end

return function(args)
  store.write_even_if_full()
  if args.client then
    call('ZADD', own('clients'), 'XX', now, args.client)
  end
  local reaped, dead_client = reap(args.connected_s)
  local more_due, more_rested, more_to_tend = expire_jobs(), end_rests(), upkeep.stride({ jobs = store.BATCH })
  return { reaped = reaped, unfinished = dead_client and true or more_due or more_rested or more_to_tend }
end
