-- A tenant's token rate. Tokens are paid for with time: `paid_until` is when those used so far will have been earned.

local limits = {}

-- A rate may be overdrawn by this many seconds' worth.
local BURST_S = 60

-- Positive while the tenant is over its rate.
function limits.overdrawn_s(tenant, now)
  return tenant.tokens_per_s > 0 and tenant.paid_until - now - BURST_S or 0
end

function limits.paid_until(tenant, now, tokens)
  return math.max(tenant.paid_until, now) + (tenant.tokens_per_s > 0 and tokens / tenant.tokens_per_s or 0)
end

return limits
