-- A worker's one call per step. It logs what the step produced, decides who gets the slots, and returns the jobs that
-- the worker now holds, which the worker adopts as they are. So a lost reply needs no repair: the call is repeated.

-- Tokens that a job runs before it can be made to yield again.
local TURN = 8
-- How long a job is left for a worker with more room.
local DEFER_S = 0.1
local TENANTS_SCANNED, JOBS_SCANNED = 16, 32

local worker = load_record('workers', args.worker)
if not worker then
  return false
end
local free_key = own('free', worker.model)

-- Emit -----------------------------------------------------------------------------------------------------------------

local function emit(job, report)
  local before, last = job.tokens, nil
  for _, event in ipairs(report.events) do
    local kind, packed, tokens = event[1], event[2], event[3]
    if kind == 'done' or kind == 'failed' then
      last = event
      break
    end
    append(job, packed, tokens)
    if kind == 'progress' then
      call('HSET', job.key, 'progress', packed)
    end
  end
  local drawn = job.tokens - before
  -- A replay takes a slot's time, so it counts towards fairness; usage counts each token once.
  local prompt_read = math.max(math.min(job.reach + report.prefilled, job.prompt_tokens), job.prompt_charged)
  record_usage(load_tenant(job.queue.tenant), prompt_read - job.prompt_charged, drawn)
  add_to_total(worker.model, 'prompt_tokens', prompt_read - job.prompt_charged)
  add_to_total(worker.model, 'completion_tokens', drawn)
  charge(job.queue, PROMPT_COST * report.prefilled + REPLY_COST * drawn)

  job.step, job.turn, job.reach = report.step, job.turn + report.prefilled + drawn, job.reach + report.prefilled + drawn
  job.deaths = drawn > 0 and 0 or job.deaths
  call('HSET', job.key, 'step', job.step, 'turn', job.turn, 'reach', job.reach, 'tokens', job.tokens,
    'event', job.event, 'deaths', job.deaths, 'prompt_charged', prompt_read)
  if last and last[1] == 'done' then
    finish(job, 'finished', last[2])
    call('HINCRBY', rq('worker', worker.name), 'successful_job_count', 1)
  elseif last then
    finish(job, 'failed', last[2])
    call('HINCRBY', rq('worker', worker.name), 'failed_job_count', 1)
  end
end

local function can_hand_over(job)
  return args.hand_over == 'all'
    or args.hand_over == 'resumable'
    and (job.tokens == 0 or (ready_context(worker.model) or -1) >= count(call('HGET', job.key, 'need')))
end

local running, parked, served = {}, {}, {}
for _, job in ipairs(held_jobs(worker.name)) do
  local report = args.reports[job.id]
  if report and report.execution == job.execution then
    if report.step == job.step + 1 then
      emit(job, report)
      served[#served + 1] = job.queue
    elseif report.step > job.step then
      requeue(job) -- Redis lost writes in a failover, so the job goes on from the log that is left
    end
  end
  if job.execution and can_hand_over(job) then
    requeue(job)
  end
  if job.execution then
    table.insert(job.parked and parked or running, job)
  end
end

-- The floor follows the lowest tenant that wants a slot. While none does, service is free: it follows the highest.
local floors = {}
for _, queue in ipairs(served) do
  floors[queue.pool] = math.max(floors[queue.pool] or -math.huge, counter_of(queue))
end
for pool, highest in pairs(floors) do
  local lowest = tonumber(call('ZRANGE', own('waiting', pool), 0, 0, 'WITHSCORES')[2])
  for _, job in ipairs(parked) do
    if job.queue.pool == pool then
      lowest = math.min(lowest or math.huge, counter_of(job.queue))
    end
  end
  raise_floor(pool, lowest or highest)
end

-- Claim ----------------------------------------------------------------------------------------------------------------

local function remove(jobs, job)
  for i, other in ipairs(jobs) do
    if other == job then
      return table.remove(jobs, i)
    end
  end
end

local claims = 0
local function grant_slot(job)
  local queue = job.queue
  if job.parked then
    remove(parked, job)
  else
    claims = claims + 1
    job.execution = string.format('%s%06d%03d', clock[1], clock[2], claims)
    job.worker, job.step = worker.name, 0
    local execution = job.id .. ':' .. job.execution
    call('LREM', queue.key, 1, job.id)
    call('SREM', own('begun', queue.model), job.id)
    call('HSET', own('held', worker.name), job.id, job.execution .. ' ' .. queue.name)
    call('HSET', job.key, 'status', 'started', 'origin', queue.name, 'worker_name', worker.name, 'owner', job.execution,
      'started_at', rq_date(), 'step', 0, 'reach', 0)
    call('HSETNX', job.key, 'started', now)
    -- RQ's records of an execution. The score never lapses, or `rq info` would reap the job by RQ's rules.
    call('ZADD', rq('wip', queue.name), '+inf', execution)
    call('ZADD', rq('executions', job.id), '+inf', job.execution)
    call('SADD', rq('worker', worker.name, 'executions'), execution)
    call('HSET', rq('execution', execution), 'id', job.execution, 'job_id', job.id, 'created_at', now,
      'last_heartbeat', now, 'worker_name', worker.name)
  end
  job.parked, job.turn = false, 0
  call('HSET', job.key, 'parked', 0, 'turn', 0)
  call('SADD', own('running', queue.tenant), job.id)
  table.insert(running, job)
  raise_floor(queue.pool, counter_of(queue))
  review(queue)
end

local function park(job)
  job.parked = true
  call('HSET', job.key, 'parked', 1)
  table.insert(parked, remove(running, job))
  vacate_slot(job)
end

local function runs_alone(job)
  return job.deaths >= DEATHS_TO_RUN_ALONE
end

-- The first job of a queue that this worker can take.
local function first_fitting(queue)
  for _, id in ipairs(call('LRANGE', queue.key, 0, JOBS_SCANNED - 1)) do
    local job = load_job(id, queue)
    if not job or job.ended or job.execution or settle(job).ended then
      call('LREM', queue.key, 1, id)
      if job and job.ended then -- `rq requeue` cannot revive it: its prompt is gone
        call('HSET', job.key, 'status', job.ended)
      end
    else
      local f = call('HMGET', job.key, 'need', 'queued_at', 'host')
      job.fresh = now - (tonumber(f[2]) or 0) < DEFER_S
      -- One worker empties itself for a job that must run alone. The others go on.
      local host = runs_alone(job) and f[3] and f[3] ~= worker.name and load_record('workers', f[3])
      if count(f[1]) <= worker.context_limit and (not host or host.draining or #running + #parked == 0) then
        return job
      end
    end
  end
end

-- Who wants a slot in one class, with a counter of at most `ceiling`; lowest first, and parked before queued.
local function contenders(background, ceiling, with_queued)
  local list = {}
  for _, job in ipairs(parked) do
    local counter = counter_of(job.queue)
    if job.queue.background == background and counter <= ceiling then
      list[#list + 1] = { counter = counter, order = '0' .. job.execution, queue = job.queue, job = job }
    end
  end
  if with_queued then
    local waiting = call('ZRANGEBYSCORE', own('waiting', queue_of(worker.model, '', background).pool), '-inf',
      ceiling == math.huge and '+inf' or ceiling, 'LIMIT', 0, TENANTS_SCANNED)
    for i, tenant in ipairs(waiting) do
      local queue = queue_of(worker.model, tenant, background)
      list[#list + 1] = { counter = counter_of(queue), order = string.format('1%02d', i), queue = queue }
    end
  end
  table.sort(list, function(a, b)
    if a.counter ~= b.counter then
      return a.counter < b.counter
    end
    return a.order < b.order
  end)
  return list
end

local function job_of(contender)
  if contender.job then
    return not at_slot_cap(load_tenant(contender.queue.tenant)) and contender.job
  end
  return call('EXISTS', rq('suspended')) == 0 and review(contender.queue) and first_fitting(contender.queue)
end

-- An idle machine serves a job faster than a shared one, and nobody should yield while a slot is free elsewhere.
local function left_for_another(job)
  if job.parked or not job.fresh or #running == 0 then
    return false
  end
  local roomiest = call('ZREVRANGE', free_key, 0, 1, 'WITHSCORES')
  local room = tonumber(roomiest[1] == worker.name and roomiest[4] or roomiest[2]) or 0
  return room > worker.slots - #running
end

local taking, deferred = not worker.draining and not args.hand_over, false

local function next_job()
  for _, background in ipairs({ false, true }) do
    for _, contender in ipairs(contenders(background, math.huge, taking)) do
      local job = (contender.job or taking) and job_of(contender)
      if job and not job.parked and runs_alone(job) and #running + #parked > 0 then
        call('HSET', job.key, 'host', worker.name)
        taking = false
      elseif job and left_for_another(job) then
        taking, deferred = false, true
      elseif job then
        return job
      end
    end
  end
  -- A reply that has begun can end on no other version of the model, so the last worker of a version sees it through.
  if worker.draining and args.hand_over ~= 'all' then
    for _, id in ipairs(call('SRANDMEMBER', own('begun', worker.model), JOBS_SCANNED)) do
      local job = load_job(id)
      local need = job and count(call('HGET', job.key, 'need'))
      if job and not settle(job).ended and need <= worker.context_limit and need > (ready_context(worker.model) or -1)
        and (not runs_alone(job) or #running + #parked == 0) then
        return job
      end
    end
  end
end

-- The running job with the weakest claim: background first, then the highest counter, then the newest.
local function weakest()
  local found, found_counter
  for _, job in ipairs(running) do
    if job.queue.background or job.turn >= TURN then
      local counter = job.queue.background and math.huge or counter_of(job.queue)
      if not found or counter > found_counter or counter == found_counter and job.execution > found.execution then
        found, found_counter = job, counter
      end
    end
  end
  return found, found_counter
end

local function holds_job_of(queue)
  for _, jobs in ipairs({ running, parked }) do
    for _, job in ipairs(jobs) do
      if job.queue.name == queue.name then
        return true
      end
    end
  end
end

local function preempt()
  local victim, counter = weakest()
  if not victim then
    return false
  end
  local places = worker.parking_places - #parked
  local ceiling = counter - LEAD / weight_of(victim.queue)
  for _, contender in ipairs(contenders(false, ceiling, taking and places > 0)) do
    -- A parked job trades places with the victim. The last free place is kept for a tenant who has nothing here.
    local has_place = contender.job or places > 1 or victim.queue.background or not holds_job_of(contender.queue)
    local job = has_place and job_of(contender)
    if job and (job.parked or not runs_alone(job)) and not left_for_another(job) then
      park(victim)
      grant_slot(job)
      return true
    end
  end
end

local function isolated()
  return running[1] and runs_alone(running[1])
end

while #running < worker.slots and not isolated() do
  local job = next_job()
  if not job then
    break
  end
  grant_slot(job)
end
while #running == worker.slots and not isolated() and preempt() do
end

local room = (worker.draining or isolated() or not (taking or deferred)) and 0 or worker.slots - #running
if room > 0 then
  call('ZADD', free_key, room, worker.name)
else
  call('ZREM', free_key, worker.name)
end
if claims > 0 then
  call('HSET', rq('worker', worker.name), 'state', 'busy')
  if call('EXISTS', own('waiting', worker.model), own('waiting', worker.model, 'background')) > 0 then
    ring(worker.model)
  end
end

local held = {}
for _, jobs in ipairs({ parked, running }) do
  for _, job in ipairs(jobs) do
    held[#held + 1] = { job.id, job.execution, job.queue.tenant, job.step, job.parked }
  end
end
return held
