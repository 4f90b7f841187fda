-- Tenants' limits and fairness counters. docs/fleet.md derives the bound from these constants.

local PROMPT_COST, REPLY_COST = 1, 2
-- A job yields once its tenant has had this much more service than one that waits.
local LEAD = 64
-- Others overshoot that lead before they are stopped. A tenant that runs and queues nothing is owed up to this much.
local MOST_OWED = 256
-- A token rate may be overdrawn by this many seconds' worth.
local BURST_S = 60
local RECENT_S = 60

local function load_tenant(name)
  local f = call('HMGET', own('tenant', name), 'weight', 'max_slots', 'tokens_per_s', 'paid_until', 'recent',
    'recent_at', 'prompt_tokens', 'completion_tokens')
  return {
    name = name, weight = tonumber(f[1]) or 1, max_slots = tonumber(f[2]) or 0, tokens_per_s = tonumber(f[3]) or 0,
    paid_until = math.max(tonumber(f[4]) or 0, now),
    recent = (tonumber(f[5]) or 0) * math.exp(math.min((tonumber(f[6]) or 0) - now, 0) / RECENT_S),
    prompt_tokens = tonumber(f[7]) or 0, completion_tokens = tonumber(f[8]) or 0,
  }
end

-- Positive while the tenant is over its token rate.
local function overdrawn_s(tenant)
  return tenant.tokens_per_s > 0 and tenant.paid_until - now - BURST_S or 0
end

local function at_slot_cap(tenant)
  return tenant.max_slots > 0 and call('SCARD', own('running', tenant.name)) >= tenant.max_slots
end

local function record_usage(tenant, prompt_tokens, completion_tokens)
  local tokens = prompt_tokens + completion_tokens
  local cost_s = tenant.tokens_per_s > 0 and tokens / tenant.tokens_per_s or 0
  call('HSET', own('tenant', tenant.name), 'paid_until', tenant.paid_until + cost_s,
    'recent', tenant.recent + tokens, 'recent_at', now, 'prompt_tokens', tenant.prompt_tokens + prompt_tokens,
    'completion_tokens', tenant.completion_tokens + completion_tokens)
end

-- A step asks for these many times, and a call to Redis costs far more than a table. Nothing else runs meanwhile.
local floors, weights, counters = {}, {}, {}

-- A pool's floor follows the lowest waiting counter and never falls. '*' is no tenant's name.
local function floor_of(pool)
  floors[pool] = floors[pool] or tonumber(call('HGET', own('counters', pool), '*')) or 0
  return floors[pool]
end

local function raise_floor(pool, value)
  if value > floor_of(pool) then
    floors[pool] = value
    call('HSET', own('counters', pool), '*', value)
  end
end

local function weight_of(queue)
  local name = queue.tenant
  weights[name] = weights[name] or tonumber(call('HGET', own('tenant', name), 'weight')) or 1
  return weights[name]
end

local function counter_within(queue, credit)
  local name = queue.name
  counters[name] = counters[name] or tonumber(call('HGET', own('counters', queue.pool), queue.tenant)) or -math.huge
  return math.max(counters[name], floor_of(queue.pool) - credit / weight_of(queue))
end

-- Service divided by weight. Idling earns no credit beyond LEAD, which is just enough to be served at once.
local function counter_of(queue)
  return counter_within(queue, LEAD)
end

local function set_counter(queue, counter)
  if counter ~= counters[queue.name] then
    counters[queue.name] = counter
    call('HSET', own('counters', queue.pool), queue.tenant, counter)
  end
end

local function charge(queue, cost)
  set_counter(queue, counter_within(queue, MOST_OWED) + cost / weight_of(queue))
  call('ZADD', own('waiting', queue.pool), 'XX', counter_of(queue), queue.tenant)
end

-- Lists the tenant as waiting if it has a job that its limits allow to start, and unlists it if not.
local function review(queue)
  local waiting = own('waiting', queue.pool)
  if call('LLEN', queue.key) > 0 then
    local tenant = load_tenant(queue.tenant)
    if overdrawn_s(tenant) > 0 then
      call('ZADD', own('resting'), now + overdrawn_s(tenant), queue.name)
    elseif not at_slot_cap(tenant) then
      set_counter(queue, counter_of(queue))
      if call('ZADD', waiting, counter_of(queue), queue.tenant) == 1 then
        ring(queue.model)
      end
      return true
    end
  end
  call('ZREM', waiting, queue.tenant)
  return false
end
