-- Upkeep, which every API and worker calls about once a second. It takes no lock, so a caller may die at any point.

local BATCH = 200
-- How long an API process may be silent before the jobs attached to its connections are cancelled.
local CLIENT_LEASE_S = 30
local UNUSED_CARD_S = 60

local function past(key, time)
  return call('ZRANGEBYSCORE', key, '-inf', time, 'LIMIT', 0, BATCH)
end

-- After an outage every lease looks lapsed, so a caller reaps only once it has been connected for a whole lease.
local function reap()
  local reaped = {}
  for _, name in ipairs(past(own('leases'), now)) do
    local worker = load_record('workers', name)
    if not worker or args.connected_s >= worker.lease_s then
      dismiss(name, true)
      reaped[#reaped + 1] = name
    end
  end
  for _, client in ipairs(args.connected_s >= CLIENT_LEASE_S and past(own('clients'), now - CLIENT_LEASE_S) or {}) do
    for _, id in ipairs(call('SMEMBERS', own('attached', client))) do
      local job = load_job(id)
      if job and not job.ended then
        fail(job, 'canceled', 'The API process that held the connection is gone.')
      end
    end
    call('DEL', own('attached', client))
    call('ZREM', own('clients'), client)
  end
  return reaped
end

local function forget(name, id)
  call('ZREM', own('due'), name .. ' ' .. id)
  call('DEL', rq('job', id), rq('results', id), own('log', id))
  for _, model in ipairs(call('HKEYS', own('models'))) do
    call('SREM', own('live', model), id)
    call('SREM', own('begun', model), id)
  end
  call('ZREM', own('jobs', name), id)
  if call('EXISTS', own('jobs', name)) == 0 then
    call('SREM', own('tenants'), name)
    -- A debt against the token rate outlives the jobs that ran it up.
    call('EXPIRE', own('tenant', name), math.ceil(load_tenant(name).paid_until - now))
  end
end

-- A job is due first at its deadline, and again when its result expires.
local function expire_jobs()
  local due = past(own('due'), now)
  for _, member in ipairs(due) do
    local tenant, id = string.match(member, '^(%S+) (.*)$')
    local job = load_job(id)
    if not job or job.ended or job.queue.tenant ~= tenant then
      forget(tenant, id)
    elseif not job.execution and (ready_context(job.queue.model) or -1) < count(call('HGET', job.key, 'need')) then
      fail(job, 'unavailable', 'No worker with this version of the model and a large enough context came before the deadline.')
    else
      fail(job, 'deadline', 'The job did not end before its deadline.')
    end
  end
  return #due == BATCH
end

-- Jobs with no token yet may run on another version of their model, if that reads their token ids alike.
local function move_unstarted(queue, heir)
  local target, moved = queue_of(heir.fingerprint, queue.tenant, queue.background), 0
  local ids = call('LRANGE', queue.key, 0, -1)
  for i = #ids, 1, -1 do
    local job = load_job(ids[i], queue)
    if job and job.tokens == 0 and count(call('HGET', job.key, 'need')) <= heir.ready_context then
      call('LREM', queue.key, -1, job.id)
      call('SREM', own('live', queue.model), job.id)
      call('HSET', job.key, 'origin', target.name)
      job.queue = target
      push(job, 'LPUSH')
      moved = moved + 1
      if moved == 5 * BATCH then
        break
      end
    end
  end
  review(target)
end

local function tend_queue(queue, model)
  if model and model.heir then
    move_unstarted(queue, model.heir)
  end
  review(queue) -- RQ's tools push and remove jobs without telling the waiting list
  local finished, failed, canceled = rq('finished', queue.name), rq('failed', queue.name), rq('canceled', queue.name)
  for _, registry in ipairs({ finished, failed, canceled }) do
    call('ZREMRANGEBYSCORE', registry, '-inf', now)
  end
  if call('EXISTS', queue.key, rq('wip', queue.name), rq('workers', queue.name), finished, failed, canceled) == 0 then
    call('SREM', rq('queues'), queue.key)
    call('HDEL', own('counters', queue.pool), queue.tenant)
  end
end

local function tend_models()
  local models, staffed = {}, {}
  for _, model in ipairs(load_records('models')) do
    models[model.fingerprint] = model
    model.ready_context = ready_context(model.fingerprint)
  end
  for _, worker in ipairs(load_records('workers')) do
    staffed[worker.model] = true
  end
  for fingerprint, model in pairs(models) do
    for _, other in pairs(model.ready_context and {} or models) do
      if other.name == model.name and other.family == model.family
        and (other.ready_context or 0) > (model.heir and model.heir.ready_context or 0) then
        model.heir = other
      end
    end
    if not staffed[fingerprint] and now - model.seen > UNUSED_CARD_S and call('EXISTS', own('live', fingerprint)) == 0
      and call('HGET', own('latest'), model.name) ~= fingerprint then
      call('HDEL', own('models'), fingerprint)
      call('DEL', own('card', fingerprint), own('counters', fingerprint), own('counters', fingerprint, 'background'))
    end
  end
  return models
end

write_even_if_full()
if args.client then
  call('ZADD', own('clients'), 'XX', now, args.client)
end
local reaped = reap()
local unfinished = expire_jobs()
for _, name in ipairs(past(own('resting'), now)) do
  call('ZREM', own('resting'), name)
  review(queue_named(name))
end

-- The walk over all queues is shared: one caller takes a stride, at most five times a second.
local scan = call('HMGET', own('scan'), 'cursor', 'at')
if math.abs(now - (tonumber(scan[2]) or 0)) >= 0.2 then
  local models = tend_models()
  local stride = call('SSCAN', rq('queues'), scan[1] or 0, 'COUNT', 50)
  call('HSET', own('scan'), 'cursor', stride[1], 'at', now)
  for _, key in ipairs(stride[2]) do
    local queue = queue_named(string.sub(key, #rq('queue', '') + 1))
    if queue then
      tend_queue(queue, models[queue.model])
    end
  end
end
return { reaped = reaped, unfinished = unfinished }
