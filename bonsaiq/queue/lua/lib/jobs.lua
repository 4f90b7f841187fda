-- A job's life: queued, held by a worker (running or parked), ended.

-- For jobs that reached a queue without the enqueue script.
local STRAY_TTL_S = 600
local DEATHS_TO_RUN_ALONE, DEATHS_TO_FAIL = 2, 3

local function count(field)
  local number = tonumber(field)
  return number and number >= 0 and number < 2 ^ 53 and math.floor(number) or 0
end

-- Nil if there is no such job. RQ's tools write these hashes too, so no field is taken on trust.
local function load_job(id, found_in)
  local key = RQ_PREFIX .. 'job:' .. id
  local f = redis.pcall('HMGET', key, 'status', 'origin', 'ended', 'worker_name', 'owner', 'parked', 'step', 'turn',
    'reach', 'tokens', 'event', 'deaths', 'prompt_tokens', 'prompt_charged')
  local queue = f[1] and (found_in or f[2] and queue_named(f[2]))
  return queue and {
    id = id, key = key, queue = queue, status = f[1], ended = f[3], worker = f[4], execution = f[5],
    parked = f[6] == '1', step = count(f[7]), turn = count(f[8]), reach = count(f[9]), tokens = count(f[10]),
    event = count(f[11]), deaths = count(f[12]), prompt_tokens = count(f[13]), prompt_charged = count(f[14]),
  } or nil
end

local function last_event_id(job)
  return job.tokens .. '-' .. job.event
end

-- The caller stores job.tokens and job.event. Naming the previous id lets a subscriber see that it missed one.
local function append(job, packed, tokens)
  local previous, log = last_event_id(job), own('log', job.id)
  job.tokens, job.event = job.tokens + tokens, tokens > 0 and 1 or job.event + 1
  local id = last_event_id(job)
  redis.pcall('XADD', log, id, 'e', packed) -- fails only on a log that was tampered with
  call('PUBLISH', log, previous .. ' ' .. id .. ' ' .. packed)
end

local function parked_jobs(queue)
  local jobs = {}
  for _, execution in ipairs(call('ZRANGE', rq('wip', queue.name), 0, -1)) do
    local job = load_job(string.match(execution, '^[^:]*'), queue)
    if job and job.parked then
      jobs[#jobs + 1] = job
    end
  end
  return jobs
end

local function vacate_slot(job)
  local queue = job.queue
  call('SREM', own('running', queue.tenant), job.id)
  local is_capped = load_tenant(queue.tenant).max_slots > 0
  for _, background in ipairs({ false, true }) do
    local class = queue_of(queue.model, queue.tenant, background)
    review(class)
    -- A job that only the cap holds back may be parked on a worker that has gone idle.
    for _, waiting in ipairs(is_capped and parked_jobs(class) or {}) do
      wake(waiting.worker or '')
    end
  end
end

-- Takes the job from its worker, which can write nothing more to it.
local function disown(job)
  local execution = job.id .. ':' .. job.execution
  call('HDEL', own('held', job.worker or ''), job.id)
  call('HDEL', job.key, 'owner', 'parked')
  call('ZREM', rq('wip', job.queue.name), execution)
  call('SREM', rq('worker', job.worker or '', 'executions'), execution)
  call('DEL', rq('execution', execution), rq('executions', job.id))
  job.execution = false
  vacate_slot(job)
end

local function push(job, command)
  call(command, job.queue.key, job.id)
  call('SADD', rq('queues'), job.queue.key)
  call('SADD', own('live', job.queue.model), job.id)
end

-- Takes a waiting job off every list on which it waits.
local function unlist(job)
  call('LREM', job.queue.key, 1, job.id)
  call('SREM', own('begun', job.queue.model), job.id)
  call('ZREM', own('expected', call('HGET', job.key, 'warmest') or ''), job.id)
end

local function requeue(job)
  disown(job)
  call('HSET', job.key, 'status', 'queued', 'last_reach', job.reach, 'queued_at', now)
  call('HDEL', job.key, 'worker_name', 'progress', 'left_at')
  push(job, 'LPUSH')
  if job.tokens > 0 then
    call('SADD', own('begun', job.queue.model), job.id)
  end
  review(job.queue)
end

-- Writes the last event, the status and the expiry, and erases the prompt.
local function finish(job, status, packed)
  local queue = job.queue
  local f = call('HMGET', job.key, 'result_ttl', 'idempotency', 'client')
  local ttl_s = count(f[1]) > 0 and math.min(count(f[1]), 2 ^ 30) or STRAY_TTL_S
  if job.execution then
    disown(job)
  else
    unlist(job)
    review(queue)
  end
  append(job, packed, 0)
  call('HSET', job.key, 'status', status, 'ended', status, 'ended_at', rq_date(), 'data', '', 'final', packed,
    'tokens', job.tokens, 'event', job.event)
  call('HDEL', job.key, 'prefixes')
  job.status, job.ended = status, status
  call('EXPIRE', job.key, ttl_s)
  call('EXPIRE', own('log', job.id), ttl_s)
  if f[2] then
    call('EXPIRE', own('idempotency', queue.tenant, f[2]), ttl_s)
  end
  if f[3] then
    call('SREM', own('attached', f[3]), job.id)
  end
  call('SREM', own('live', queue.model), job.id)
  add_to_total(queue.model, status, 1)
  call('ZADD', rq(status, queue.name), now + ttl_s, job.id)
  call('ZADD', own('due'), now + ttl_s, queue.tenant .. ' ' .. job.id)
end

local function fail(job, code, message)
  local packed = cmsgpack.pack({ FORMAT_VERSION, { kind = 'failed', code = code, message = message } })
  finish(job, code == 'canceled' and 'canceled' or 'failed', packed)
end

-- RQ's own cancel and stop change the status and nothing else. This does the rest.
local function settle(job)
  if not job.ended and job.status ~= (job.execution and 'started' or 'queued') then
    fail(job, 'canceled', 'The job was canceled through RQ.')
  end
  return job
end

local function tenants_job(tenant, id)
  local job = load_job(id)
  return job and job.queue.tenant == tenant and settle(job) or nil
end

-- The worker's jobs, less those that were ended or deleted behind its back.
local function held_jobs(worker)
  local jobs, held = {}, call('HGETALL', own('held', worker))
  for i = 1, #held, 2 do
    local id = held[i]
    local execution, name = string.match(held[i + 1], '^(%S+) (%S+)$')
    local queue = queue_named(name)
    local job = load_job(id, queue)
    if not job then
      disown({ id = id, key = rq('job', id), queue = queue, worker = worker, execution = execution })
    else
      job.worker, job.execution = worker, execution
      if job.ended then
        disown(job)
      elseif not settle(job).ended then
        jobs[#jobs + 1] = job
      end
    end
  end
  return jobs
end

-- Removes a worker and returns its jobs to the front of their queues. If it died, they are suspects.
local function dismiss(name, died)
  local worker = load_record('workers', name)
  if worker then
    call('ZREM', own('free', worker.model), name)
    call('SREM', rq('workers', queue_of(worker.model, 'default').name), rq('worker', name))
    add_to_total(worker.model, 'lost_workers', died and 1 or 0)
  end
  for _, job in ipairs(held_jobs(name)) do
    if died and not job.parked and job.reach <= count(call('HGET', job.key, 'last_reach')) then
      job.deaths = job.deaths + 1
      call('HSET', job.key, 'deaths', job.deaths)
    end
    if job.deaths >= DEATHS_TO_FAIL then
      fail(job, 'internal', 'Three workers died or hung on this job, the last while running nothing else.')
    else
      requeue(job)
      add_to_total(job.queue.model, 'failovers', died and 1 or 0)
    end
  end
  call('HDEL', own('workers'), name)
  call('ZREM', own('leases'), name)
  call('SREM', rq('workers'), rq('worker', name))
  call('DEL', rq('worker', name), own('warm', name), own('expected', name))
end
