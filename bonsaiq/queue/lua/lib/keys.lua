-- The names of keys and queues. docs/storage.md lists them.

local settings = require('settings')

local keys = {}

local function under(prefix)
  return function(a, b, c)
    return c and prefix .. a .. ':' .. b .. ':' .. c or b and prefix .. a .. ':' .. b or prefix .. a
  end
end
keys.rq, keys.own = under(settings.rq_prefix), under(settings.own_prefix)

-- One RQ queue per model, tenant and class. The tenants of a pool compete with each other. A front end's users
-- are tenants `account.user`; any other tenant is its own account.
function keys.queue(model, tenant, background)
  local suffix = background and ':background' or ''
  local name = model .. ':' .. tenant .. suffix
  return {
    name = name, key = keys.rq('queue', name), pool = model .. suffix,
    model = model, tenant = tenant, account = string.match(tenant, '^[^.]*'), background = background,
  }
end

-- Nil for a queue of some other program.
function keys.queue_named(name)
  local model, tenant, suffix = string.match(name, '^([^:]+@%x+):([^: ]+)(.*)$')
  if suffix == '' or suffix == ':background' then
    return keys.queue(model, tenant, suffix ~= '')
  end
end

function keys.queue_at(key)
  return keys.queue_named(string.sub(key, #keys.rq('queue', '') + 1))
end

return keys
