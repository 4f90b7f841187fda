-- Which job should get a slot here.

local TENANTS_SCANNED, JOBS_SCANNED, EXPECTED_SCANNED = 16, 32, 16
-- A job whose prefix is cached here may pass the job whose turn it is, if its tenant's counter is at most QUANTUM
-- higher. That job is passed at most MAX_PASSES times.
local QUANTUM, MAX_PASSES = 256, 8
-- A cached prefix of this many blocks is worth waiting for a busier worker, for PATIENCE times what reading it takes.
local WORTHWHILE_BLOCKS, PATIENCE = 4, 4
-- How long a job is left for a worker that has a slot for it, and should therefore take it at once.
local DEFER_S = 0.1

local free_key = own('free', worker.model)

local function runs_alone(job)
  return job.deaths >= DEATHS_TO_RUN_ALONE
end

local function takes_jobs(name)
  local other = name and name ~= worker.name and load_record('workers', name)
  return other and not other.draining and other.model == worker.model
end

-- An idle machine serves a job faster than a shared one, and nobody should yield while a slot is free elsewhere.
local function another_has_more_room()
  local roomiest = call('ZREVRANGE', free_key, 0, 1, 'WITHSCORES')
  local room = tonumber(roomiest[1] == worker.name and roomiest[4] or roomiest[2]) or 0
  return #running > 0 and room > worker.slots - #running
end

local function waits_for_its_cache(job, warmest, lost_blocks)
  local has_room = (tonumber(call('ZSCORE', free_key, warmest)) or 0) >= math.max(worker.slots - #running, 1)
  if lost_blocks < WORTHWHILE_BLOCKS and not has_room then
    return false
  end
  call('HSETNX', job.key, 'left_at', now)
  local waited_s = now - (tonumber(call('HGET', job.key, 'left_at')) or 0)
  return waited_s < DEFER_S + PATIENCE * lost_blocks * BLOCK_TOKENS * args.prompt_token_s
end

-- Nil if this worker cannot take the job, false if another should, else the blocks saved by running it here.
local function appraise(job)
  local f = call('HMGET', job.key, 'need', 'queued_at', 'host', 'prefixes', 'warmest', 'warmest_blocks', 'passes')
  -- One worker empties itself for a job that must run alone. The others go on.
  if count(f[1]) > worker.context_limit or runs_alone(job) and takes_jobs(f[3]) and #running + #parked > 0 then
    return nil
  end
  if worker.draining then
    return stranded(job) and math.huge or nil
  end
  local here = warm_blocks(worker.name, f[4] or '', 0)
  local saved = takes_jobs(f[5]) and here - count(f[6]) or here
  if saved < 0 and waits_for_its_cache(job, f[5], -saved) then
    return false
  end
  if saved < WORTHWHILE_BLOCKS and now - (tonumber(f[2]) or 0) < DEFER_S and another_has_more_room() then
    return false
  end
  return (count(f[7]) >= MAX_PASSES or runs_alone(job)) and math.huge or saved
end

local function is_suspended()
  return call('EXISTS', rq('suspended')) == 1
end

-- What is left of a tenant's slot cap for background jobs. An interactive job that could run has its place kept, even
-- if it waits for another worker; so this is negative while background jobs are in its way.
local function room_for_background(name)
  local tenant = load_tenant(name)
  if tenant.max_slots == 0 then
    return math.huge
  end
  local queue = queue_of(worker.model, name, false)
  local room = tenant.max_slots - call('SCARD', own('running', name)) - #parked_jobs(queue)
  local queued = call('LRANGE', queue.key, 0, JOBS_SCANNED - 1)
  if #queued > 0 and overdrawn_s(tenant) <= 0 and not is_suspended() then
    local context = ready_context(worker.model) or superseded and worker.context_limit or -1
    for _, id in ipairs(queued) do
      if room < 0 then
        break -- this runs at every step, and the sign is all that counts
      end
      local job = load_job(id, queue)
      if job and count(call('HGET', job.key, 'need')) <= context then
        room = room - 1
      end
    end
  end
  return room
end

local function may_claim(queue)
  return not is_suspended() and review(queue) and (not queue.background or room_for_background(queue.tenant) > 0)
end

-- The first job of a queue that this worker should take, and the blocks that it saves. False if the jobs that fit
-- are all left for other workers; nil if none fits.
local function first_of(queue)
  local verdict
  for _, id in ipairs(may_claim(queue) and call('LRANGE', queue.key, 0, JOBS_SCANNED - 1) or {}) do
    local job = load_job(id, queue)
    if not job or job.ended or job.execution or settle(job).ended then
      call('LREM', queue.key, 1, id)
      if job and job.ended then -- `rq requeue` cannot revive it: its prompt is gone
        call('HSET', job.key, 'status', job.ended)
      end
    else
      local saved = appraise(job)
      if saved then
        return job, saved
      elseif saved == false then
        verdict = false
      end
    end
  end
  return verdict
end

-- The job that this worker has read most of, if that saves more than `head` does; else `head`.
local function warmest_job(head, head_saved, ceiling)
  local key = own('expected', worker.name)
  local expected = call('ZREVRANGE', key, 0, EXPECTED_SCANNED - 1, 'WITHSCORES')
  for i = 1, #expected, 2 do
    if tonumber(expected[i + 1]) <= head_saved then
      break
    end
    local job = load_job(expected[i])
    if not job or job.status ~= 'queued' then
      call('ZREM', key, expected[i])
    elseif job.queue.pool == head.queue.pool and counter_of(job.queue) <= ceiling and not runs_alone(job)
      and call('LPOS', job.queue.key, job.id, 'MAXLEN', JOBS_SCANNED) and may_claim(job.queue) then
      call('HSET', head.key, 'passes', count(call('HGET', head.key, 'passes')) + 1)
      return job
    end
  end
  return head
end

-- Who wants a slot in one class, with a counter of at most `ceiling`; lowest first, and parked before queued.
local function contenders(background, ceiling, with_queued)
  table.sort(parked, function(a, b) return a.execution > b.execution end)
  local list = {}
  for i, job in ipairs(parked) do
    local counter = counter_of(job.queue)
    if job.queue.background == background and counter <= ceiling then
      list[#list + 1] = { counter = counter, order = -i, queue = job.queue, job = job }
    end
  end
  if with_queued then
    local waiting = call('ZRANGEBYSCORE', own('waiting', queue_of(worker.model, '', background).pool), '-inf',
      ceiling == math.huge and '+inf' or ceiling, 'WITHSCORES', 'LIMIT', 0, TENANTS_SCANNED)
    for i = 1, #waiting, 2 do
      local queue = queue_of(worker.model, waiting[i], background)
      list[#list + 1] = { counter = tonumber(waiting[i + 1]), order = i, queue = queue }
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

local function may_resume(job)
  if job.queue.background then
    return room_for_background(job.queue.tenant) > 0
  end
  return not at_slot_cap(load_tenant(job.queue.tenant))
end

local taking = args.hand_over ~= 'all' and (superseded or not worker.draining)

local function next_of_class(background)
  local ceiling
  for _, contender in ipairs(contenders(background, math.huge, taking)) do
    if contender.job then
      if may_resume(contender.job) then
        return contender.job
      end
    elseif taking and (not ceiling or contender.counter <= ceiling) then
      local job, saved = first_of(contender.queue)
      if job ~= nil and not ceiling then
        ceiling = contender.counter + QUANTUM / weight_of(contender.queue)
        raise_floor(contender.queue.pool, contender.counter) -- past any tenant whose jobs fit no worker
      end
      if job and runs_alone(job) and #running + #parked > 0 then
        call('HSET', job.key, 'host', worker.name)
        taking = false
      elseif job then
        return warmest_job(job, saved, ceiling)
      end
    end
  end
end

-- For a draining worker. These do not wait for their tenant's turn or limits, since the worker cannot stay for that.
local function next_begun()
  for _, id in ipairs(call('SRANDMEMBER', own('begun', worker.model), JOBS_SCANNED)) do
    local job = load_job(id)
    if job and not settle(job).ended and appraise(job) and (not runs_alone(job) or #running + #parked == 0) then
      return job
    end
  end
end

local function next_job()
  return worker.draining and args.hand_over ~= 'all' and next_begun() or next_of_class(false) or next_of_class(true)
end
