-- A page of the queues and of the tenants. `cursors` has one for each of the two scans that has not ended.

local jobs, keys = require('lib.jobs'), require('lib.keys')
local store, tenants = require('lib.store'), require('lib.tenants')
local call, own = redis.call, keys.own

local PAGE = 100

local function queue_load(key)
  local queue = keys.queue_at(key)
  local head = queue and call('LINDEX', key, 0)
  local queued_at = head and tonumber(redis.pcall('HGET', keys.rq('job', head), 'queued_at')) or store.now
  return queue and {
    name = queue.name, fingerprint = queue.model, tenant = queue.tenant,
    priority = queue.background and 'background' or 'interactive', queued = call('LLEN', key),
    held = call('ZCARD', keys.rq('wip', queue.name)), parked = #jobs.parked_in(queue),
    head_wait_s = math.max(store.now - queued_at, 0),
  }
end

local function tenant_load(name)
  local tenant = tenants.load(name)
  return {
    name = name, weight = tenant.weight, running = call('SCARD', own('running', name)),
    prompt_tokens = tenant.prompt_tokens, completion_tokens = tenant.completion_tokens, recent_tokens = tenant.recent,
  }
end

local SETS = { queues = keys.rq('queues'), tenants = own('tenants') }
local LOADS = { queues = queue_load, tenants = tenant_load }

return function(args)
  local page = { queues = {}, tenants = {}, cursors = {} }
  for name, cursor in pairs(args.cursors) do
    local scan, loads = call('SSCAN', SETS[name], cursor, 'COUNT', PAGE), page[name]
    page.cursors[name] = scan[1] ~= '0' and scan[1] or nil
    for _, member in ipairs(scan[2]) do
      loads[#loads + 1] = LOADS[name](member)
    end
  end
  return page
end
