-- Queues all of a request's jobs or none. Repeating the call changes nothing.

local policy = args.tenant
local queue = queue_of(args.model, policy.name, args.background)
local tenant_key = own('tenant', policy.name)
local ids = {}
for i, job in ipairs(args.jobs) do
  ids[i] = job.id
end

if call('EXISTS', rq('job', ids[1])) == 1 then
  return { ids = ids, created = true }
end

local idempotency_key = args.idempotency and own('idempotency', policy.name, args.idempotency)
local earlier = idempotency_key and call('GET', idempotency_key)
if earlier then
  earlier = cmsgpack.unpack(earlier)
  if earlier.digest ~= args.digest then
    return { refused = 'conflict' }
  end
  return { ids = earlier.ids, created = false }
end

if call('HEXISTS', own('models'), args.model) == 0 then
  return { refused = 'model' }
end
if call('SISMEMBER', own('tenants'), policy.name) == 0 and call('SCARD', own('tenants')) >= args.max_tenants then
  return { refused = 'tenants' }
end
if call('LLEN', queue.key) + #ids > policy.max_queued then
  return { refused = 'queue' }
end
local tenant = load_tenant(policy.name)
tenant.tokens_per_s = (policy.tokens_per_minute or 0) / 60
if overdrawn_s(tenant) > 0 then
  return { refused = 'rate', retry_after_s = overdrawn_s(tenant) }
end

call('SADD', own('tenants'), policy.name)
call('HSET', tenant_key, 'weight', policy.weight, 'max_slots', policy.max_slots or 0,
  'tokens_per_s', tenant.tokens_per_s)
call('PERSIST', tenant_key)

local date = rq_date()
for _, job in ipairs(args.jobs) do
  local key = rq('job', job.id)
  call('HSET', key, 'status', 'queued', 'origin', queue.name, 'data', job.data, 'description', 'generate',
    'created_at', date, 'enqueued_at', date, 'timeout', -1, 'result_ttl', args.result_ttl_s,
    'failure_ttl', args.result_ttl_s, 'created', now, 'queued_at', now, 'need', job.need,
    'prompt_tokens', job.prompt_tokens)
  if job.prefixes ~= '' then
    local warmest, blocks = warmest_worker(args.model, job.prefixes, job.need)
    call('HSET', key, 'prefixes', job.prefixes, 'warmest', warmest or '', 'warmest_blocks', blocks)
    if warmest then
      call('ZADD', own('expected', warmest), blocks, job.id)
      wake(warmest)
    end
  end
  if args.idempotency then
    call('HSET', key, 'idempotency', args.idempotency)
  end
  if args.client then
    call('HSET', key, 'client', args.client)
    call('SADD', own('attached', args.client), job.id)
  end
  push({ id = job.id, queue = queue }, 'RPUSH')
  call('ZADD', own('jobs', policy.name), call('HINCRBY', tenant_key, 'serial', 1), job.id)
  call('ZADD', own('due'), now + args.deadline_s, policy.name .. ' ' .. job.id)
end
if args.client then
  call('ZADD', own('clients'), now, args.client)
end
if idempotency_key then
  call('SET', idempotency_key, cmsgpack.pack({ digest = args.digest, ids = ids }),
    'EX', math.ceil(args.deadline_s) + args.result_ttl_s)
end
if call('ZSCORE', own('waiting', queue.pool), policy.name) then
  ring(args.model) -- its earlier jobs may be waiting for a particular worker
end
review(queue)
return { ids = ids, created = true }
