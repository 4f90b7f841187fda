-- A job's life: queued, held by a worker (running or parked), ended, forgotten.

local affinity, backlog, fleet = require('lib.affinity'), require('lib.backlog'), require('lib.fleet')
local jobs, keys, rq, store = require('lib.jobs'), require('lib.keys'), require('lib.rq'), require('lib.store')
local placement, settings, tenants = require('policy.placement'), require('settings'), require('lib.tenants')
local ledger, parts, requests = require('lib.ledger'), require('lib.parts'), require('lib.requests')
local unread = require('lib.unread')
local call, own, count, now = redis.call, keys.own, store.count, store.now

local transitions = {}

-- For jobs that reached a queue without the enqueue script.
local STRAY_TTL_S = 600

local function vacate_slot(job)
  local queue = job.queue
  call('SREM', own('running', queue.tenant), job.id)
  local is_capped = tenants.load(queue.tenant).max_slots > 0
  for _, background in ipairs({ false, true }) do
    local class = keys.queue(queue.model, queue.tenant, background)
    backlog.review(class)
    -- A job that only the cap holds back may be parked on a worker that has gone idle.
    for _, waiting in ipairs(is_capped and jobs.parked_in(class) or {}) do
      fleet.wake(waiting.worker or '')
    end
  end
end

-- Takes the job from its worker, which can write nothing more to it.
local function disown(job)
  call('HDEL', own('held', job.worker or ''), job.id)
  call('HDEL', job.key, 'owner', 'parked')
  rq.end_execution(job)
  job.execution = false
  vacate_slot(job)
end

function transitions.claim(job, worker, execution)
  job.worker, job.execution, job.step = worker.name, execution, 0
  backlog.remove(job)
  call('HSET', own('held', worker.name), job.id, execution .. ' ' .. job.queue.name)
  -- The first token fixes this, so that the reply ends at the same place on any worker.
  job.need = job.flexible and math.min(job.flexible, worker.context_limit) or job.need
  call('HSET', job.key, 'owner', execution, 'step', 0, 'reach', 0, 'context', job.need)
  rq.start_execution(job)
  affinity.note_warm(worker, job, 0) -- the worker has the rest of a long prompt noted as it fetches the job
end

-- Gives a slot to a job that was just claimed, or is parked.
function transitions.run(job)
  job.parked, job.turn = false, 0
  call('HSET', job.key, 'parked', 0, 'turn', 0)
  call('SADD', own('running', job.queue.tenant), job.id)
  backlog.review(job.queue)
end

function transitions.park(job)
  job.parked = true
  call('HSET', job.key, 'parked', 1)
  vacate_slot(job)
end

function transitions.requeue(job)
  disown(job)
  job.flexible = job.tokens == 0 and job.flexible
  call('HSET', job.key, 'status', 'queued', 'last_reach', job.reach, 'queued_at', now)
  call('HDEL', job.key, 'worker_name', 'progress', 'left_at')
  backlog.push(job, 'LPUSH')
  backlog.review(job.queue)
end

-- To the front of the same tenant's queue for another version. The caller reviews both queues.
function transitions.move(job, target)
  backlog.remove(job)
  call('SREM', own('live', job.queue.model), job.id)
  unread.set(job.queue.model, job.id, 0)
  call('SREM', own('begun', job.queue.model), job.id) -- or the first release's last worker would run it a second time
  call('HSET', job.key, 'origin', target.name)
  job.queue = target
  backlog.push(job, 'LPUSH')
end

-- Writes the last event, the status, the usage and the expiry, and erases the prompt.
function transitions.finish(job, status, packed)
  local queue = job.queue
  local f = call('HMGET', job.key, 'result_ttl', 'idempotency', 'unstored', 'key_id')
  local ttl_s = count(f[1]) > 0 and math.min(count(f[1]), 2 ^ 30) or STRAY_TTL_S
  if job.execution then
    disown(job)
  else
    backlog.remove(job)
    backlog.review(queue)
  end
  jobs.append(job, packed, 0)
  job.status, job.ended = status, status
  rq.end_job(job, status, ttl_s)
  call('HSET', job.key, 'ended', status, 'final', packed, 'tokens', job.tokens, 'event', job.event)
  call('HDEL', job.key, 'prefixes', 'prefixes_at', 'spans')
  requests.release(job.id, queue.tenant)
  call('EXPIRE', job.key, ttl_s)
  call('EXPIRE', own('log', job.id), ttl_s)
  if f[2] then
    call('EXPIRE', own('idempotency', queue.tenant, f[2]), ttl_s)
  end
  -- A reply that is not to be stored stays tied to its API process, so that it goes if that dies before erasing it.
  if job.client and not f[3] then
    call('SREM', own('attached', job.client), job.id)
  end
  if f[4] then
    call('SREM', own('keyed', f[4]), job.id)
  end
  call('SREM', own('live', queue.model), job.id)
  unread.set(queue.model, job.id, 0)
  fleet.add_to_total(queue.model, status, 1)
  ledger.record(job, status, packed)
  call('ZADD', own('due'), now + ttl_s, queue.tenant .. ' ' .. job.id)
end

function transitions.fail(job, code, message)
  local packed = cmsgpack.pack({ settings.format_version, { kind = 'failed', code = code, message = message } })
  transitions.finish(job, code == 'canceled' and 'canceled' or 'failed', packed)
end

local function remove(tenant, id)
  call('UNLINK', keys.rq('job', id), keys.rq('results', id), own('log', id), own('attachment', tenant, id))
  requests.release(id, tenant)
  for _, model in ipairs(call('HKEYS', own('models'))) do
    unread.set(model, id, 0)
    if call('SREM', own('live', model), id) == 1 then
      backlog.unindex(keys.queue(model, tenant, false), id)
      backlog.unindex(keys.queue(model, tenant, true), id)
    end
  end
  call('ZREM', own('jobs', tenant), id)
end

-- For a job that has ended, or whose hash is gone.
function transitions.forget(tenant, id)
  remove(tenant, id)
  call('ZREM', own('due'), tenant .. ' ' .. id)
  if call('EXISTS', own('jobs', tenant)) == 0 then
    tenants.retire(tenant)
  end
end

-- Removes an ended job before its time. Its id stays due, so that its tenant's usage is shown for as long as ever.
function transitions.erase(job)
  call('SREM', own('attached', job.client or ''), job.id)
  call('DEL', own('idempotency', job.queue.tenant, call('HGET', job.key, 'idempotency') or ''))
  rq.unlist_ended(job)
  remove(job.queue.tenant, job.id)
end

-- Takes a batch of jobs out of a set, and fails those that have not ended. Returns the batch and their number.
function transitions.fail_batch(set, code, message)
  local batch, failed = {}, 0
  for _, id in ipairs(call('SPOP', set, store.BATCH)) do
    local job = jobs.load(id)
    batch[#batch + 1] = job
    if job and not job.ended then
      transitions.fail(job, code, message)
      failed = failed + 1
    end
  end
  return batch, failed
end

-- Does away with a batch of a dead API process's jobs, and after the last with the process.
function transitions.remove_client(client)
  local set = own('attached', client)
  local batch = transitions.fail_batch(set, 'canceled', 'The API process that held the connection is gone.')
  for _, job in ipairs(batch) do
    if call('HEXISTS', job.key, 'unstored') == 1 then
      transitions.erase(job)
    end
  end
  if call('EXISTS', set) == 0 then
    call('ZREM', own('clients'), client)
  end
end

-- RQ's own cancel and stop change the status and nothing else. This does the rest.
function transitions.settle(job)
  if not job.ended and job.status ~= (job.execution and 'started' or 'queued') then
    transitions.fail(job, 'canceled', 'The job was canceled through RQ.')
  end
  return job
end

function transitions.is_queued(job)
  return not job.execution and not transitions.settle(job).ended
end

-- The job of an entry in a queue or its index. Nil, and the entry is gone, if RQ's tools have made it untrue.
function transitions.queued_job(queue, id)
  local job = jobs.load(id, queue)
  if job and transitions.is_queued(job) then
    return job
  end
  call('LREM', queue.key, 1, id)
  backlog.unindex(queue, id)
  if job and job.ended then -- `rq requeue` cannot revive it: its prompt is gone
    call('HSET', job.key, 'status', job.ended)
  elseif not job and call('ZSCORE', own('jobs', queue.tenant), id) then
    transitions.forget(queue.tenant, id)
  end
end

function transitions.tenants_job(tenant, id)
  local job = jobs.load(id)
  return job and job.queue.tenant == tenant and transitions.settle(job) or nil
end

-- The worker's jobs, less those that were ended or deleted behind its back.
function transitions.held_jobs(worker)
  local found, held = {}, call('HGETALL', own('held', worker))
  for i = 1, #held, 2 do
    local id = held[i]
    local execution, name = string.match(held[i + 1], '^(%S+) (%S+)$')
    local queue = keys.queue_named(name)
    local job = jobs.load(id, queue) or { id = id, key = keys.rq('job', id), queue = queue, ended = true }
    job.worker, job.execution = worker, execution
    if job.ended then
      disown(job)
    elseif not transitions.settle(job).ended then
      found[#found + 1] = job
    end
  end
  return found
end

-- Removes a worker and returns its jobs to the front of their queues. If it died, they may be the cause.
function transitions.remove_worker(name, died)
  local worker = store.record('workers', name)
  if worker then
    call('ZREM', own('free', worker.model), name)
    call('ZREM', own('ready', worker.model), name)
    parts.forget(worker)
    fleet.add_to_total(worker.model, 'lost_workers', died and 1 or 0)
  end
  for _, job in ipairs(transitions.held_jobs(name)) do
    if died and not job.parked and job.reach <= count(call('HGET', job.key, 'last_reach')) then
      job.deaths = job.deaths + 1
      call('HSET', job.key, 'deaths', job.deaths)
    end
    if placement.must_fail(job) then
      transitions.fail(job, 'internal', 'Three workers died or hung on this job, the last while running nothing else.')
    else
      transitions.requeue(job)
      fleet.add_to_total(job.queue.model, 'failovers', died and 1 or 0)
    end
  end
  call('HDEL', own('workers'), name)
  call('ZREM', own('leases'), name)
  call('DEL', own('warm', name), own('expected', name))
  rq.unlist_worker(name, worker and worker.model)
end

return transitions
