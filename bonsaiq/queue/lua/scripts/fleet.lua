-- Models and workers, which is all that routing needs; with `whole`, also slots, queues and tenants.

local keys, store, tenants = require('lib.keys'), require('lib.store'), require('lib.tenants')
local transitions = require('lib.transitions')
local call, own = redis.call, keys.own

local function queue_load(queue)
  local head = call('LINDEX', queue.key, 0)
  local queued_at = head and tonumber(redis.pcall('HGET', keys.rq('job', head), 'queued_at')) or store.now
  return {
    fingerprint = queue.model, tenant = queue.tenant, priority = queue.background and 'background' or 'interactive',
    queued = call('LLEN', queue.key), held = call('ZCARD', keys.rq('wip', queue.name)),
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

return function(args)
  local fleet = { models = store.records('models'), workers = store.records('workers'), queues = {}, tenants = {} }
  for _, model in ipairs(fleet.models) do
    model.jobs = call('SCARD', own('live', model.fingerprint))
    model.latest = call('HGET', own('latest'), model.name) == model.fingerprint
    model.totals = args.whole and call('HGETALL', own('totals', model.name)) or nil
  end
  if args.whole then
    for _, worker in ipairs(fleet.workers) do
      worker.running, worker.parked = 0, 0
      for _, job in ipairs(transitions.held_jobs(worker.name)) do
        local state = job.parked and 'parked' or 'running'
        worker[state] = worker[state] + 1
      end
    end
    for _, key in ipairs(call('SMEMBERS', keys.rq('queues'))) do
      local queue = keys.queue_at(key)
      fleet.queues[#fleet.queues + 1] = queue and queue_load(queue)
    end
    for i, name in ipairs(call('SMEMBERS', own('tenants'))) do
      fleet.tenants[i] = tenant_load(name)
    end
  end
  return fleet
end
