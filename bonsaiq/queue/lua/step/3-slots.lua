-- Fills free slots, pre-empts, and answers.

-- Tokens that a job runs before it can be made to yield again.
local TURN = 8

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
    unlist(job)
    call('HSET', own('held', worker.name), job.id, job.execution .. ' ' .. queue.name)
    call('HSET', job.key, 'status', 'started', 'origin', queue.name, 'worker_name', worker.name, 'owner', job.execution,
      'started_at', rq_date(), 'step', 0, 'reach', 0)
    call('HSETNX', job.key, 'started', now)
    local f = call('HMGET', job.key, 'prefixes', 'result_ttl')
    note_warm(worker, f[1] or '', count(f[2]))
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
  review(queue)
end

local function park(job)
  job.parked = true
  call('HSET', job.key, 'parked', 1)
  table.insert(parked, remove(running, job))
  vacate_slot(job)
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
    local has_place = places > 1 or victim.queue.background or not holds_job_of(contender.queue)
    local job = contender.job or has_place and first_of(contender.queue)
    if job and (job.parked and may_resume(job) or not job.parked and not runs_alone(job)) then
      park(victim)
      grant_slot(job)
      return true
    end
  end
end

-- A tenant at its slot cap is on no waiting list, so its own background job has to make way unasked. One that can
-- end nowhere else runs on, since a draining worker has no time to lose.
local function blocks_own_tenant(job)
  return job.queue.background and room_for_background(job.queue.tenant) < 0 and not (worker.draining and stranded(job))
end

local function isolated()
  return running[1] and runs_alone(running[1])
end

for i = #running, 1, -1 do
  if #parked < worker.parking_places and not isolated() and blocks_own_tenant(running[i]) then
    park(running[i])
  end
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

local room = taking and not worker.draining and not isolated() and worker.slots - #running or 0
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
