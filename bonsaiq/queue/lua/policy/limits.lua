-- A tenant's token rate. Tokens are paid for with time: `paid_until` is when those used so far will have been earned.

local limits = {}

-- A rate may be overdrawn by this many seconds' worth.
local BURST_S = 60
-- A job that cannot be parked must be read again later, so it runs on for this many seconds' worth before it leaves.
local GRACE_S = 10

-- Positive while the tenant is over its rate.
function limits.overdrawn_s(tenant, now)
  return tenant.tokens_per_s > 0 and tenant.paid_until - now - BURST_S or 0
end

-- What becomes of a running job: nil, 'park' or 'requeue'.
function limits.pause(overdrawn_s, can_park)
  return overdrawn_s > 0 and can_park and 'park' or overdrawn_s > GRACE_S and 'requeue' or nil
end

function limits.paid_until(tenant, now, tokens)
  return math.max(tenant.paid_until, now) + (tenant.tokens_per_s > 0 and tokens / tenant.tokens_per_s or 0)
end

return limits
