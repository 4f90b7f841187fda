-- The walk over all versions and queues. `budget.jobs` is how many more jobs the call may change.

local backlog, fleet, jobs = require('lib.backlog'), require('lib.fleet'), require('lib.jobs')
local keys, rq, shares, store = require('lib.keys'), require('lib.rq'), require('lib.shares'), require('lib.store')
local transitions = require('lib.transitions')
local call, own, now = redis.call, keys.own, store.now

local upkeep = {}

local UNUSED_CARD_S, STRIDE_S, STRIDE_QUEUES = 60, 0.2, 50

-- Jobs that asked for no limit make do with the largest context there is.
local function shrink_flexible(model, context, budget)
  local index = own('flexible', model)
  for _, id in ipairs(call('ZRANGEBYSCORE', index, '(' .. context, '+inf', 'LIMIT', 0, math.max(budget.jobs, 0))) do
    call('ZREM', index, id)
    budget.jobs = budget.jobs - 1
    local job = jobs.load(id)
    if job and job.flexible and transitions.is_queued(job) then
      job.need = math.max(context, job.prompt_tokens + 1)
      call('HSET', job.key, 'context', job.need)
      backlog.index(job)
      backlog.review(job.queue)
    end
  end
end

local function retire(model)
  local fingerprint = model.fingerprint
  call('HDEL', own('models'), fingerprint)
  call('HSET', own('retired'), fingerprint, model.name)
  for _, peer in ipairs(call('SMEMBERS', own('peers', fingerprint))) do
    call('SREM', own('peers', peer), fingerprint)
  end
  -- Only the first release wrote `begun`.
  call('UNLINK', own('card', fingerprint), own('peers', fingerprint), own('begun', fingerprint))
  for _, name in ipairs({ 'counters', 'waiting' }) do
    call('UNLINK', own(name, fingerprint), own(name, fingerprint, 'background'))
  end
end

-- The first release reaps a dead worker without taking it off `ready`.
local function mend_ready(model)
  for _, name in ipairs(call('ZRANGE', own('ready', model), -1, -1)) do
    if call('HEXISTS', own('workers'), name) == 0 then
      call('ZREM', own('ready', model), name)
      return mend_ready(model)
    end
  end
end

-- Returns the successors of the versions that have no ready worker.
local function tend_models(budget)
  local models, served, successors = store.records('models'), {}, {}
  for _, worker in ipairs(store.records('workers')) do
    served[worker.model] = true
  end
  for _, model in ipairs(models) do
    mend_ready(model.fingerprint)
  end
  for _, model in ipairs(models) do
    local fingerprint = model.fingerprint
    local context = fleet.ready_context(fingerprint)
    if not context then
      local successor, superseded = fleet.successor(model, models)
      successors[fingerprint], context = successor, successor and successor.context
      if superseded and not successor and not served[fingerprint] and budget.jobs > 0 then
        -- Somebody holds a connection open for each of these, and would be served at once by asking again.
        budget.jobs = budget.jobs - #transitions.fail_batch(own('awaited', fingerprint), 'unavailable',
          'The model was replaced by another while the request waited. Send it again.')
      end
    end
    if context then
      shrink_flexible(fingerprint, context, budget)
    end
    if not served[fingerprint] and now - model.seen > UNUSED_CARD_S and call('EXISTS', own('live', fingerprint)) == 0
      and call('HGET', own('latest'), model.name) ~= fingerprint then
      retire(model)
    end
  end
  return successors
end

local function move_jobs(queue, successor, budget)
  local context = successor.is_same and 2 ^ 53 or successor.context
  local least = backlog.least_need(queue)
  if not least or least > context then
    return
  end
  local target = keys.queue(successor.fingerprint, queue.tenant, queue.background)
  for _, id in ipairs(backlog.newest(queue, context)) do
    if budget.jobs <= 0 then
      break
    elseif successor.is_same or not call('ZSCORE', own('resumable', queue.model), id) then
      budget.jobs = budget.jobs - 1
      local job = transitions.queued_job(queue, id)
      if job and job.need <= context and (successor.is_same or job.tokens == 0) then
        transitions.move(job, target)
      elseif job then
        backlog.index(job)
      end
    end
  end
  backlog.review(target)
end

local function mend_index(queue, budget)
  local only_listed, maybe_gone = backlog.out_of_step(queue)
  for i = 1, math.min(#only_listed, budget.jobs) do
    local job = transitions.queued_job(queue, only_listed[i])
    if job then
      backlog.index(job)
    end
    budget.jobs = budget.jobs - 1
  end
  for _, id in ipairs(maybe_gone) do
    if budget.jobs > 0 and not transitions.queued_job(queue, id) then
      budget.jobs = budget.jobs - 1
    end
  end
end

-- One caller takes a stride, at most five times a second unless the last one found work. True if this one did.
function upkeep.stride(budget)
  local scan = call('HMGET', own('scan'), 'cursor', 'at')
  if math.abs(now - (tonumber(scan[2]) or 0)) < STRIDE_S then
    return false
  end
  local before = budget.jobs
  local successors = tend_models(budget)
  local stride = call('SSCAN', keys.rq('queues'), scan[1] or 0, 'COUNT', STRIDE_QUEUES)
  for _, key in ipairs(stride[2]) do
    local queue = keys.queue_at(key)
    if queue then
      if successors[queue.model] then
        move_jobs(queue, successors[queue.model], budget)
      end
      mend_index(queue, budget)
      backlog.review(queue)
      if rq.prune_queue(queue, own('needs', queue.name)) then
        shares.forget(queue)
      end
    end
  end
  local found_work = budget.jobs < before
  call('HSET', own('scan'), 'cursor', budget.jobs > 0 and stride[1] or scan[1] or 0, 'at', found_work and 0 or now)
  return found_work
end

return upkeep
