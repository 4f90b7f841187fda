-- Models and workers, which is all that routing needs; with `whole`, also slots, queues and tenants.

local models, workers, queues, tenants = load_records('models'), load_records('workers'), {}, {}
for _, model in ipairs(models) do
  model.jobs = call('SCARD', own('live', model.fingerprint))
  model.latest = call('HGET', own('latest'), model.name) == model.fingerprint
end

if args.whole then
  for _, model in ipairs(models) do
    local fields = call('HGETALL', own('totals', model.name))
    model.totals = {}
    for i = 1, #fields, 2 do
      model.totals[fields[i]] = tonumber(fields[i + 1])
    end
  end
  for _, worker in ipairs(workers) do
    worker.running, worker.parked = 0, 0
    for _, job in ipairs(held_jobs(worker.name)) do
      local state = job.parked and 'parked' or 'running'
      worker[state] = worker[state] + 1
    end
  end
  for _, key in ipairs(call('SMEMBERS', rq('queues'))) do
    local queue = queue_named(string.sub(key, #rq('queue', '') + 1))
    if queue then
      local head = call('LINDEX', queue.key, 0)
      local queued_at = head and tonumber(redis.pcall('HGET', rq('job', head), 'queued_at')) or now
      queues[#queues + 1] = {
        fingerprint = queue.model, tenant = queue.tenant, priority = queue.background and 'background' or 'interactive',
        queued = call('LLEN', queue.key), held = call('ZCARD', rq('wip', queue.name)),
        head_wait_s = math.max(now - queued_at, 0),
      }
    end
  end
  for i, name in ipairs(call('SMEMBERS', own('tenants'))) do
    local tenant = load_tenant(name)
    tenants[i] = {
      name = name, weight = tenant.weight, running = call('SCARD', own('running', name)),
      prompt_tokens = tenant.prompt_tokens, completion_tokens = tenant.completion_tokens, recent_tokens = tenant.recent,
    }
  end
end
return { models = models, workers = workers, queues = queues, tenants = tenants }
