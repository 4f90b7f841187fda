-- Workers and the versions of models that they serve.

local keys, store = require('lib.keys'), require('lib.store')
local call, own = redis.call, keys.own

local fleet = {}

function fleet.add_to_total(model, field, amount)
  local record = amount > 0 and store.record('models', model)
  if record then
    call('HINCRBY', own('totals', record.name), field, amount)
  end
end

function fleet.name_of(fingerprint)
  local model = store.record('models', fingerprint)
  return model and model.name or call('HGET', own('retired'), fingerprint) or fingerprint
end

-- The largest context among a version's workers that still take jobs; nil if there is none.
function fleet.ready_context(model)
  local largest
  for _, worker in ipairs(store.records('workers')) do
    if worker.model == model and not worker.draining then
      largest = math.max(largest or 0, worker.context_limit)
    end
  end
  return largest
end

-- The roomiest ready version to which this one's unstarted jobs may move, and whether any other has its name.
function fleet.successor(model, models)
  local found, superseded = nil, false
  for _, other in ipairs(models) do
    local context = other.name == model.name and other.fingerprint ~= model.fingerprint
      and fleet.ready_context(other.fingerprint)
    superseded = superseded or context and true
    if context and other.family == model.family and context > (found and found.context or 0) then
      found = { fingerprint = other.fingerprint, context = context }
    end
  end
  return found, superseded
end

-- Nil if a worker could take the queued job. Else what it needs, and the largest context if there is a worker.
function fleet.obstacle(job)
  local context = fleet.ready_context(job.queue.model)
  if job.need > (context or -1) then
    return { need = job.need, context = context }
  end
end

-- False if the worker is not listening.
function fleet.wake(name)
  return call('PUBLISH', keys.rq('pubsub', name), '{"command":"claim"}') > 0
end

-- Wakes the worker with the most free slots. That one wakes the next if it leaves work behind.
function fleet.wake_roomiest(model)
  local free = own('free', model)
  for _, name in ipairs(call('ZREVRANGE', free, 0, 7)) do
    if fleet.wake(name) then
      return
    end
    call('ZREM', free, name) -- it is dead or cut off, and lists itself again if it comes back
  end
end

return fleet
