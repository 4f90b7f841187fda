-- The stored side of fairness: counters, floors, and the list of tenants that wait.

local fairness, tenants = require('policy.fairness'), require('lib.tenants')
local call, own = redis.call, require('lib.keys').own

local shares = {}

-- Among a pool's counters, where it is no tenant's name.
local FLOOR = '*'
local loaded = {}

local function stored(pool, name)
  loaded[pool] = loaded[pool] or {}
  local counters = loaded[pool]
  counters[name] = counters[name] or tonumber(call('HGET', own('counters', pool), name))
    or name == FLOOR and 0 or -math.huge
  return counters[name]
end

local function raise(pool, name, value)
  if value > stored(pool, name) then
    loaded[pool][name] = value
    call('HSET', own('counters', pool), name, value)
  end
end

function shares.raise_floor(pool, value)
  raise(pool, FLOOR, value)
end

function shares.counter(queue)
  local pool, name = queue.pool, queue.tenant
  return fairness.counter(stored(pool, name), stored(pool, FLOOR), tenants.load(name).weight)
end

function shares.charge(queue, prompt_tokens, reply_tokens)
  local pool, name = queue.pool, queue.tenant
  raise(pool, name,
    fairness.charged(stored(pool, name), stored(pool, FLOOR), tenants.load(name).weight, prompt_tokens, reply_tokens))
  call('ZADD', own('waiting', pool), 'XX', shares.counter(queue), name)
end

-- True if the tenant was not waiting before.
function shares.list(queue)
  raise(queue.pool, queue.tenant, shares.counter(queue))
  return call('ZADD', own('waiting', queue.pool), shares.counter(queue), queue.tenant) == 1
end

function shares.unlist(queue)
  call('ZREM', own('waiting', queue.pool), queue.tenant)
end

function shares.forget(queue)
  call('HDEL', own('counters', queue.pool), queue.tenant)
end

-- The floor follows the lowest tenant that wants a slot. While none does, service is free: it follows the highest.
function shares.advance_floors(served, parked)
  local highest_served = {}
  for _, job in ipairs(served) do
    highest_served[job.queue.pool] = math.max(highest_served[job.queue.pool] or -math.huge, shares.counter(job.queue))
  end
  for pool, highest in pairs(highest_served) do
    local lowest = tonumber(call('ZRANGE', own('waiting', pool), 0, 0, 'WITHSCORES')[2])
    for _, job in ipairs(parked) do
      if job.queue.pool == pool then
        lowest = math.min(lowest or math.huge, shares.counter(job.queue))
      end
    end
    raise(pool, FLOOR, lowest or highest)
  end
end

return shares
