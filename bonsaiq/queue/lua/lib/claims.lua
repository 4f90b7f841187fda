-- Which job should get a slot on a worker. `step` is the worker's state within one call; scripts/step.lua makes it.

local affinity, backlog, draining = require('lib.affinity'), require('lib.backlog'), require('lib.draining')
local fairness, placement = require('policy.fairness'), require('policy.placement')
local fleet, jobs, keys, rq = require('lib.fleet'), require('lib.jobs'), require('lib.keys'), require('lib.rq')
local shares, store, tenants = require('lib.shares'), require('lib.store'), require('lib.tenants')
local contenders, requests = require('lib.contenders'), require('lib.requests')
local transitions = require('lib.transitions')
local call, own, count, now, runs_alone = redis.call, keys.own, store.count, store.now, placement.runs_alone

local claims = {}

local JOBS_SCANNED, EXPECTED_SCANNED = 32, 16

local function is_empty(step)
  return #step.running + #step.parked == 0
end

local function is_peer(worker, name)
  local other = name and name ~= worker.name and store.record('workers', name)
  return other and not other.draining and other.model == worker.model
end

-- An idle machine serves a job faster than a shared one, and nobody should yield while a slot is free elsewhere.
local function another_has_more_room(step)
  local roomiest = call('ZREVRANGE', own('free', step.worker.model), 0, 1, 'WITHSCORES')
  local room = tonumber(roomiest[1] == step.worker.name and roomiest[4] or roomiest[2]) or 0
  return #step.running > 0 and room > step.worker.slots - #step.running
end

local function waits_for_its_cache(step, job, warmest, lost_blocks)
  local room = tonumber(call('ZSCORE', own('free', step.worker.model), warmest)) or 0
  if lost_blocks < placement.WORTHWHILE_BLOCKS and room < math.max(step.worker.slots - #step.running, 1) then
    return false
  end
  call('HSETNX', job.key, 'left_at', now)
  local waited_s = now - (tonumber(call('HGET', job.key, 'left_at')) or 0)
  return waited_s < placement.patience_s(lost_blocks, step.prompt_token_s)
end

-- Nil if this worker cannot take the job, false if another should, else the blocks saved by running it here.
local function appraise(step, job)
  local worker = step.worker
  local f = call('HMGET', job.key, 'queued_at', 'host', 'prefixes', 'warmest', 'warmest_blocks', 'passes',
    'prefixes_at')
  -- One worker empties itself for a job that must run alone. The others go on.
  if job.need > worker.context_limit or runs_alone(job) and is_peer(worker, f[2]) and not is_empty(step) then
    return nil
  end
  if worker.draining then
    return draining.must_run(step.outlook, job) and math.huge or nil
  end
  local here = affinity.warm_blocks(worker.name, requests.prefixes(job.id, f[3], f[7]), 0)
  local saved = is_peer(worker, f[4]) and here - count(f[5]) or here
  if saved < 0 and waits_for_its_cache(step, job, f[4], -saved) then
    return false
  end
  local is_new = now - (tonumber(f[1]) or 0) < placement.DEFER_S
  if saved < placement.WORTHWHILE_BLOCKS and is_new and another_has_more_room(step) then
    return false
  end
  return (count(f[6]) >= placement.MAX_PASSES or runs_alone(job)) and math.huge or saved
end

-- What is left of a tenant's slot cap for background jobs. An interactive job that could run has its place kept, even
-- if it waits for another worker; so this is negative while background jobs are in its way.
function claims.room_for_background(step, name)
  local room = tenants.slots_left(name)
  if room == math.huge then
    return room
  end
  local worker = step.worker
  local queue = keys.queue(worker.model, name, false)
  room = room - #jobs.parked_in(queue)
  if tenants.overdrawn_s(name) <= 0 and not rq.is_suspended() then
    room = room - backlog.count_fitting(queue,
      fleet.ready_context(worker.model) or step.outlook and step.outlook.superseded and worker.context_limit or -1)
  end
  return room
end

local function may_claim(step, queue)
  return not rq.is_suspended() and (backlog.review(queue) or math.huge) <= step.worker.context_limit
    and (not queue.background or claims.room_for_background(step, queue.tenant) > 0)
end

-- How far the job's tenant is over its rate. A draining worker cannot stay for that, if the job can end nowhere else.
function claims.overdrawn_s(step, job)
  return draining.must_run(step.outlook, job) and 0 or tenants.overdrawn_s(job.queue.tenant)
end

function claims.may_resume(step, job)
  local name = job.queue.tenant
  return claims.overdrawn_s(step, job) <= 0
    and (job.queue.background and claims.room_for_background(step, name) or tenants.slots_left(name)) > 0
end

-- The first job of a queue that this worker should take, and the blocks that it saves. False if the jobs that fit
-- are all left for other workers; nil if none fits.
function claims.first_of(step, queue)
  local verdict, context = nil, step.worker.context_limit
  for _, id in ipairs(may_claim(step, queue) and backlog.oldest(queue, context, JOBS_SCANNED) or {}) do
    local job = transitions.queued_job(queue, id)
    local saved = job and appraise(step, job)
    if saved then
      return job, saved
    elseif saved == false then
      verdict = false
    elseif job and job.need > context then
      backlog.index(job)
    end
  end
  return verdict
end

-- The job that this worker has read most of, if that saves more than `head` does; else `head`.
local function warmest_job(step, head, head_saved, first)
  local key = own('expected', step.worker.name)
  local expected = call('ZREVRANGE', key, 0, EXPECTED_SCANNED - 1, 'WITHSCORES')
  for i = 1, #expected, 2 do
    if tonumber(expected[i + 1]) <= head_saved then
      break
    end
    local job = jobs.load(expected[i])
    if not job or job.status ~= 'queued' then
      call('ZREM', key, expected[i])
    elseif job.queue.pool == head.queue.pool and not runs_alone(job)
      and fairness.may_pass(shares.standing(job.queue), first)
      and call('LPOS', job.queue.key, job.id, 'MAXLEN', JOBS_SCANNED) and may_claim(step, job.queue) then
      call('HSET', head.key, 'passes', count(call('HGET', head.key, 'passes')) + 1)
      return job
    end
  end
  return head
end

local function next_of_class(step, background)
  local first
  for contender in contenders.for_free_slot(step, background) do
    if contender.job then
      if claims.may_resume(step, contender.job) then
        return contender.job
      end
    elseif step.taking and (not first or fairness.may_pass(contender, first)) then
      local job, saved = claims.first_of(step, contender.queue)
      if job ~= nil and not first then
        first = contender
        shares.lift_floors_to(first.queue)
      end
      if job and runs_alone(job) and not is_empty(step) then
        call('HSET', job.key, 'host', step.worker.name)
        step.taking = false
      elseif job then
        return warmest_job(step, job, saved, first)
      end
    end
  end
end

-- For a draining worker. These do not wait for their tenant's turn or limits, since the worker cannot stay for that.
local function next_that_must_run(step, begun)
  local may_take = step.outlook and not step.leaving and (begun or not rq.is_suspended())
  for _, id in ipairs(may_take and draining.queued_ids(step.outlook, step.worker, begun, JOBS_SCANNED) or {}) do
    local job = jobs.load(id)
    if job and transitions.is_queued(job) and appraise(step, job) and (not runs_alone(job) or is_empty(step)) then
      return job
    end
  end
end

function claims.next_job(step)
  return next_that_must_run(step, true) or next_of_class(step, false) or next_of_class(step, true)
    or is_empty(step) and next_that_must_run(step, false)
end

return claims
