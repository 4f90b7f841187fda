-- Tenants' limits and usage.

local limits, store = require('policy.limits'), require('lib.store')
local call, own, now = redis.call, require('lib.keys').own, store.now

local tenants = {}

local RECENT_S = 60
-- A step asks for a tenant many times, and a call to Redis costs far more than a table. Nothing else runs meanwhile.
local loaded = {}

function tenants.load(name)
  if not loaded[name] then
    local f = call('HMGET', own('tenant', name), 'weight', 'max_slots', 'tokens_per_s', 'paid_until', 'recent',
      'recent_at', 'prompt_tokens', 'completion_tokens')
    loaded[name] = {
      name = name, weight = tonumber(f[1]) or 1, max_slots = tonumber(f[2]) or 0, tokens_per_s = tonumber(f[3]) or 0,
      paid_until = tonumber(f[4]) or 0,
      recent = (tonumber(f[5]) or 0) * math.exp(math.min((tonumber(f[6]) or 0) - now, 0) / RECENT_S),
      prompt_tokens = tonumber(f[7]) or 0, completion_tokens = tonumber(f[8]) or 0,
    }
  end
  return loaded[name]
end

function tenants.admit(name, weight, max_slots, tokens_per_s)
  loaded[name] = nil
  call('SADD', own('tenants'), name)
  call('HSET', own('tenant', name), 'weight', weight, 'max_slots', max_slots, 'tokens_per_s', tokens_per_s)
  call('PERSIST', own('tenant', name))
end

-- A debt against the token rate outlives the jobs that ran it up.
function tenants.retire(name)
  call('SREM', own('tenants'), name)
  local debt_s = tenants.load(name).paid_until - now
  call('EXPIRE', own('tenant', name), debt_s > 0 and math.ceil(debt_s) or 0)
end

function tenants.overdrawn_s(name)
  return limits.overdrawn_s(tenants.load(name), now)
end

-- How many more of its jobs may run.
function tenants.slots_left(name)
  local cap = tenants.load(name).max_slots
  return cap == 0 and math.huge or cap - call('SCARD', own('running', name))
end

function tenants.record_usage(name, prompt_tokens, completion_tokens)
  local tenant, tokens = tenants.load(name), prompt_tokens + completion_tokens
  tenant.paid_until, tenant.recent = limits.paid_until(tenant, now, tokens), tenant.recent + tokens
  tenant.prompt_tokens = tenant.prompt_tokens + prompt_tokens
  tenant.completion_tokens = tenant.completion_tokens + completion_tokens
  call('HSET', own('tenant', name), 'paid_until', tenant.paid_until, 'recent', tenant.recent, 'recent_at', now,
    'prompt_tokens', tenant.prompt_tokens, 'completion_tokens', tenant.completion_tokens)
end

return tenants
