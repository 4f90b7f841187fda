-- Upkeep, which every API and worker calls about once a second. It takes no lock, so a caller may die at any point.

local backlog, fleet, jobs = require('lib.backlog'), require('lib.fleet'), require('lib.jobs')
local keys, rq, shares, store = require('lib.keys'), require('lib.rq'), require('lib.shares'), require('lib.store')
local transitions = require('lib.transitions')
local call, own, now = redis.call, keys.own, store.now

local BATCH = store.BATCH
-- How long an API process may be silent before the jobs attached to its connections are cancelled.
local CLIENT_LEASE_S = 30
local UNUSED_CARD_S = 60

local function past(key, time)
  return call('ZRANGEBYSCORE', key, '-inf', time, 'LIMIT', 0, BATCH)
end

-- After an outage every lease looks lapsed, so a caller reaps only once it has been connected for a whole lease.
local function reap(connected_s)
  local reaped = {}
  for _, name in ipairs(past(own('leases'), now)) do
    local worker = store.record('workers', name)
    if not worker or connected_s >= worker.lease_s then
      transitions.dismiss(name, true)
      reaped[#reaped + 1] = name
    end
  end
  local client = connected_s >= CLIENT_LEASE_S and past(own('clients'), now - CLIENT_LEASE_S)[1]
  if client then
    transitions.dismiss_client(client)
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
    elseif not job.execution and (fleet.ready_context(job.queue.model) or -1) < job.need then
      transitions.fail(job, 'unavailable',
        'No worker with this version of the model and a large enough context came before the deadline.')
    else
      transitions.fail(job, 'deadline', 'The job did not end before its deadline.')
    end
  end
  return #due == BATCH
end

-- Jobs with no token yet may run on another version of their model, if that reads their token ids alike.
local function move_unstarted(queue, successor)
  local target, moved = keys.queue(successor.fingerprint, queue.tenant, queue.background), 0
  local ids = call('LRANGE', queue.key, 0, -1)
  for i = #ids, 1, -1 do
    local job = moved < 5 * BATCH and jobs.load(ids[i], queue)
    if job and job.tokens == 0 and job.need <= successor.context then
      transitions.move(job, target)
      moved = moved + 1
    end
  end
  backlog.review(target)
end

-- Drops versions that nothing needs. Returns the successors of those that have no ready worker.
local function tend_models()
  local models, staffed, successors = store.records('models'), {}, {}
  for _, worker in ipairs(store.records('workers')) do
    staffed[worker.model] = true
  end
  for _, model in ipairs(models) do
    local fingerprint = model.fingerprint
    successors[fingerprint] = not fleet.ready_context(fingerprint) and fleet.successor(model, models)
    if not staffed[fingerprint] and now - model.seen > UNUSED_CARD_S and call('EXISTS', own('live', fingerprint)) == 0
      and call('HGET', own('latest'), model.name) ~= fingerprint then
      call('HDEL', own('models'), fingerprint)
      call('HSET', own('retired'), fingerprint, model.name)
      call('DEL', own('card', fingerprint), own('counters', fingerprint), own('counters', fingerprint, 'background'))
    end
  end
  return successors
end

-- The walk over all queues is shared: one caller takes a stride, at most five times a second.
local function walk_queues()
  local scan = call('HMGET', own('scan'), 'cursor', 'at')
  if math.abs(now - (tonumber(scan[2]) or 0)) < 0.2 then
    return
  end
  local successors = tend_models()
  local stride = call('SSCAN', keys.rq('queues'), scan[1] or 0, 'COUNT', 50)
  call('HSET', own('scan'), 'cursor', stride[1], 'at', now)
  for _, key in ipairs(stride[2]) do
    local queue = keys.queue_at(key)
    if queue then
      if successors[queue.model] then
        move_unstarted(queue, successors[queue.model])
      end
      backlog.review(queue) -- RQ's tools push and remove jobs without telling the waiting list
      if rq.prune_queue(queue) then
        shares.forget(queue)
      end
    end
  end
end

return function(args)
  store.write_even_if_full()
  if args.client then
    call('ZADD', own('clients'), 'XX', now, args.client)
  end
  local reaped, dead_client = reap(args.connected_s)
  local unfinished = expire_jobs() or dead_client and true or false
  for _, name in ipairs(past(own('resting'), now)) do
    call('ZREM', own('resting'), name)
    backlog.review(keys.queue_named(name))
  end
  walk_queues()
  return { reaped = reaped, unfinished = unfinished }
end
