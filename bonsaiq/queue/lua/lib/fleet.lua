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
  return tonumber(call('ZRANGE', own('ready', model), -1, -1, 'WITHSCORES')[2])
end

-- A version is another's peer once their workers have run side by side under one name, as in a rollout.
function fleet.note_peers(model, since)
  for _, other in ipairs(store.records('models')) do
    if other.name == model.name and other.fingerprint ~= model.fingerprint and other.seen > since then
      call('SADD', own('peers', model.fingerprint), other.fingerprint)
      call('SADD', own('peers', other.fingerprint), model.fingerprint)
    end
  end
end

-- Whether version `heir` may take over the unstarted jobs of `model`, which has the same name.
function fleet.may_succeed(heir, model)
  return heir.family == model.family
    and (heir.weights == model.weights or call('SISMEMBER', own('peers', model.fingerprint), heir.fingerprint) == 1)
end

-- The ready version that may take over this one's unstarted jobs, and whether any other has its name. With `is_same`
-- it differs only in how its fingerprint was made, and may take every job.
function fleet.successor(model, models)
  local found, superseded = nil, false
  for _, other in ipairs(models) do
    local context = other.name == model.name and other.fingerprint ~= model.fingerprint
      and fleet.ready_context(other.fingerprint)
    superseded = superseded or context and true
    if context and other.replaces == model.fingerprint then
      return { fingerprint = other.fingerprint, context = context, is_same = true }, true
    elseif context and context > (found and found.context or 0) and fleet.may_succeed(other, model) then
      found = { fingerprint = other.fingerprint, context = context }
    end
  end
  return found, superseded
end

-- Nil if a worker could take the queued job. Else what it needs, and the largest context if there is a worker, or else
-- what a supervisor says of the model.
function fleet.obstacle(job)
  local need, context = job.flexible and job.prompt_tokens + 1 or job.need, fleet.ready_context(job.queue.model)
  if need > (context or -1) then
    return { need = need, context = context, offer = not context and call('GET', own('offer', job.queue.model)) or nil }
  end
end

-- False if the worker is not listening.
function fleet.wake(name)
  return store.publish(keys.rq('pubsub', name), '{"command":"claim"}')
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
