-- A worker's one call per step; the files of this folder make one script. It logs what the step produced, decides who
-- gets the slots, and returns the jobs that the worker now holds, which the worker adopts as they are. So a lost reply
-- needs no repair: the call is repeated.

write_even_if_full()
local worker = load_record('workers', args.worker)
if not worker then
  return false
end

local prompt_total, completion_total = 0, 0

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
  -- A replay takes a slot's time, so it counts towards fairness; usage counts each token once. The prompt's usage is
  -- settled by the first token of the reply, after which `reach` would count cached tokens as read.
  local reached = before == 0 and math.min(job.reach + report.prefilled, job.prompt_tokens) or 0
  local prompt_read = math.max(reached, job.prompt_charged)
  record_usage(load_tenant(job.queue.tenant), prompt_read - job.prompt_charged, drawn)
  prompt_total, completion_total = prompt_total + prompt_read - job.prompt_charged, completion_total + drawn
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

-- For a draining worker: the largest ready context of its own version and of those to which a job can move, and
-- whether another version has taken over the model's name.
local peer_context, heir_context, superseded = -1, -1, false
if worker.draining then
  peer_context = ready_context(worker.model) or -1
  local model = load_record('models', worker.model)
  for _, other in ipairs(model and load_records('models') or {}) do
    local context = other.name == model.name and other.fingerprint ~= worker.model and ready_context(other.fingerprint)
    superseded = superseded or context and true
    if context and other.family == model.family then
      heir_context = math.max(heir_context, context)
    end
  end
end

-- Whether the job would wait in vain once this worker has gone. A reply that has begun can end on no other version,
-- and a new version may read prompts differently.
local function stranded(job)
  local need = count(call('HGET', job.key, 'need'))
  return need > peer_context and (job.tokens > 0 or superseded and need > heir_context)
end

local function can_hand_over(job)
  return args.hand_over == 'all' or args.hand_over == 'resumable' and not stranded(job)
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
add_to_total(worker.model, 'prompt_tokens', prompt_total)
add_to_total(worker.model, 'completion_tokens', completion_total)

-- The floor follows the lowest tenant that wants a slot. While none does, service is free: it follows the highest.
local highest_served = {}
for _, queue in ipairs(served) do
  highest_served[queue.pool] = math.max(highest_served[queue.pool] or -math.huge, counter_of(queue))
end
for pool, highest in pairs(highest_served) do
  local lowest = tonumber(call('ZRANGE', own('waiting', pool), 0, 0, 'WITHSCORES')[2])
  for _, job in ipairs(parked) do
    if job.queue.pool == pool then
      lowest = math.min(lowest or math.huge, counter_of(job.queue))
    end
  end
  raise_floor(pool, lowest or highest)
end
