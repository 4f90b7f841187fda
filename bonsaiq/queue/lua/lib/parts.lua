-- The parts of a split prefill: RQ jobs in a class below all others, each posted for one idle worker.
-- They lie in no tenant's queue, so nothing that counts load, usage or fairness sees them.

local fleet, keys, rq, store = require('lib.fleet'), require('lib.keys'), require('lib.rq'), require('lib.store')
local call, own = redis.call, keys.own

local parts = {}

-- Near maxmemory, what the wire holds could get a request refused. This is wire.py's bound for each worker.
local WIRE_BYTES = 5 * 2 ^ 20
local MOST_HELPERS = 32

local function queue_of(model)
  local name = model .. '::parts'
  return { name = name, key = keys.rq('queue', name) }
end

local function load(model, name)
  local packed = call('HGET', own('helpers', model), name)
  return packed and cmsgpack.unpack(packed)
end

local function save(model, name, helper)
  call('HSET', own('helpers', model), name, cmsgpack.pack(helper))
end

local function job_of(model, name, part)
  return {
    id = part.id, key = keys.rq('job', part.id), queue = queue_of(model), worker = name, execution = part.execution,
  }
end

-- A part has no result, so nothing is kept of it. The caller saves the helper.
local function erase(model, name, helper)
  local job = job_of(model, name, helper.part)
  if job.execution then
    rq.end_execution(job)
  end
  call('LREM', job.queue.key, 1, job.id)
  call('DEL', job.key)
  call('SREM', own('partners', helper.part.owner), name)
  rq.prune_queue(job.queue, job.queue.key)
  helper.part = nil
end

local function withdraw(model, name, helper)
  if helper.part then
    erase(model, name, helper)
  end
  call('HDEL', own('helpers', model), name)
end

-- Takes back an owner's parts, but for those that `keeps`.
local function dismiss(model, owner, keeps)
  for _, name in ipairs(call('SMEMBERS', own('partners', owner))) do
    local helper = load(model, name)
    if not (helper and helper.part and helper.part.owner == owner) then
      call('SREM', own('partners', owner), name)
    elseif not keeps(name, helper.part) then
      erase(model, name, helper)
      save(model, name, helper)
      fleet.wake(name)
    end
  end
end

-- False if the worker is not listening.
local function post(owner, job, wanted, name, helper)
  if not fleet.wake(name) then
    return false
  end
  local id, queue = string.sub(redis.sha1hex(wanted.line .. name .. store.now), 1, 24), queue_of(owner.model)
  rq.create_job(id, queue, 'part', wanted.data, 0)
  call('HSET', keys.rq('job', id), 'context', wanted.context, 'queued_at', store.now)
  call('RPUSH', queue.key, id)
  call('SADD', keys.rq('queues'), queue.key)
  call('SADD', own('partners', owner.name), name)
  helper.part = { id = id, owner = owner.name, line = wanted.line, tenant = job.queue.tenant }
  save(owner.model, name, helper)
  return true
end

local function has_room(workers)
  local info = call('INFO', 'memory')
  local used, limit = string.match(info, 'used_memory:(%d+)'), tonumber(string.match(info, '\nmaxmemory:(%d+)')) or 0
  return limit == 0 or tonumber(used) + workers * WIRE_BYTES < limit
end

-- An API of the first release cannot read a log that names several workers. Its jobs have their real `need`.
local function splittable(step, id)
  for _, job in ipairs(step.running) do
    if job.id == id and tonumber(call('HGET', job.key, 'need')) ~= job.need then
      return job
    end
  end
end

-- Brings the worker's parts in line with what it has `wanted`. Returns its helpers, and idle workers that could be.
function parts.call(step, wanted)
  local owner, invited, crew = step.worker, {}, {}
  local job = wanted and splittable(step, wanted.job)
  for _, name in ipairs(job and wanted.workers or {}) do
    invited[name] = true
  end
  dismiss(owner.model, owner.name, function(name, part) return invited[name] and part.line == wanted.line end)
  local listed = job and call('HGETALL', own('helpers', owner.model)) or {}
  local places = #listed > 0 and has_room(math.max(#wanted.workers, 1) + 1) and MOST_HELPERS or 0
  for i = 1, #listed, 2 do
    local name, helper = listed[i], cmsgpack.unpack(listed[i + 1])
    local is_free = not helper.part and helper.context >= wanted.context and places > (invited[name] and 0 or #crew)
    if is_free and invited[name] and not post(owner, job, wanted, name, helper) then
      withdraw(owner.model, name, helper) -- it is dead or cut off, and lists itself again if it comes back
    elseif is_free or helper.part and helper.part.owner == owner.name then
      local part = helper.part or {}
      crew[#crew + 1] = {
        worker = name, address = helper.address, layer_s = helper.layer_s, part = part.id,
        joined = part.execution ~= nil,
      }
    end
  end
  return crew
end

-- Not if the worker has given it up, RQ's tools have ended it, or the first release has reaped its owner.
local function stands(part, reports)
  return not reports[part.id] and call('HEXISTS', own('workers'), part.owner) == 1
    and call('HGET', keys.rq('job', part.id), 'status') == (part.execution and 'started' or 'queued')
end

-- Lists the worker as a helper while no job wants it, and has it claim its part. Returns that as a holding.
function parts.help(step, offer, reports)
  local model, name = step.worker.model, step.worker.name
  local helper = load(model, name)
  if not offer or #step.running > 0 or not step.taking or step.worker.draining or rq.is_suspended() then
    return helper and withdraw(model, name, helper) or nil
  end
  if helper and helper.part and not stands(helper.part, reports) then
    erase(model, name, helper)
  end
  local part = helper and helper.part or nil
  if part and not part.execution then
    part.execution = string.format('%d%06d000', store.seconds, store.microseconds)
    local job = job_of(model, name, part)
    call('LREM', job.queue.key, 1, job.id)
    call('HSET', job.key, 'owner', part.execution)
    rq.start_execution(job)
  end
  save(model, name, {
    address = offer.address, layer_s = offer.layer_s, context = step.worker.context_limit, part = part,
  })
  return part and { part.id, part.execution, part.tenant, 0, false, true }
end

function parts.is_helping(worker)
  local helper = load(worker.model, worker.name)
  return helper and helper.part ~= nil or false
end

-- For a worker that has gone: the part that it held, and those that it posted.
function parts.forget(worker)
  local helper = load(worker.model, worker.name)
  if helper then
    withdraw(worker.model, worker.name, helper)
  end
  dismiss(worker.model, worker.name, function() return false end)
end

return parts
