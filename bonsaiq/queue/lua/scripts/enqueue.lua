-- Queues all of a request's jobs or none. Repeating the call changes nothing.

local affinity, backlog, fleet = require('lib.affinity'), require('lib.backlog'), require('lib.fleet')
local keys, rq, store, tenants = require('lib.keys'), require('lib.rq'), require('lib.store'), require('lib.tenants')
local limits = require('policy.limits')
local call, own, now = redis.call, keys.own, store.now

local function refusal(args, queue, tokens_per_s)
  local name = queue.tenant
  local rate = { tokens_per_s = tokens_per_s, paid_until = tenants.load(name).paid_until }
  local overdrawn_s = limits.overdrawn_s(rate, now)
  if call('HEXISTS', own('models'), args.model) == 0 then
    return { refused = 'model' }
  elseif call('SISMEMBER', own('tenants'), name) == 0 and call('SCARD', own('tenants')) >= args.max_tenants then
    return { refused = 'tenants' }
  elseif call('LLEN', queue.key) + #args.jobs > args.tenant.max_queued then
    return { refused = 'queue' }
  elseif overdrawn_s > 0 then
    return { refused = 'rate', retry_after_s = overdrawn_s }
  end
end

local function create(args, queue, job, workers)
  local key = keys.rq('job', job.id)
  rq.create_job(job.id, queue, job.kind, job.data, args.result_ttl_s)
  call('HSET', key, 'created', now, 'queued_at', now, 'need', job.need, 'prompt_tokens', job.prompt_tokens)
  if job.prefixes ~= '' then
    local warmest, blocks = affinity.warmest_worker(workers, args.model, job.prefixes, job.need)
    call('HSET', key, 'prefixes', job.prefixes, 'warmest', warmest or '', 'warmest_blocks', blocks)
    if warmest then
      call('ZADD', own('expected', warmest), blocks, job.id)
      fleet.wake(warmest)
    end
  end
  if args.idempotency then
    call('HSET', key, 'idempotency', args.idempotency)
  end
  if args.client then
    call('HSET', key, 'client', args.client)
    call('SADD', own('attached', args.client), job.id)
  end
  backlog.push({ id = job.id, queue = queue, tokens = 0 }, 'RPUSH')
  call('ZADD', own('jobs', queue.tenant), call('HINCRBY', own('tenant', queue.tenant), 'serial', 1), job.id)
  call('ZADD', own('due'), now + args.deadline_s, queue.tenant .. ' ' .. job.id)
end

return function(args)
  local tenant, ids = args.tenant, {}
  for i, job in ipairs(args.jobs) do
    ids[i] = job.id
  end
  if call('EXISTS', keys.rq('job', ids[1])) == 1 then
    return { ids = ids, created = true }
  end
  local idempotency_key = args.idempotency and own('idempotency', tenant.name, args.idempotency)
  local earlier = idempotency_key and call('GET', idempotency_key)
  if earlier then
    earlier = cmsgpack.unpack(earlier)
    return earlier.digest == args.digest and { ids = earlier.ids, created = false } or { refused = 'conflict' }
  end
  local queue, tokens_per_s = keys.queue(args.model, tenant.name, args.background), (tenant.tokens_per_minute or 0) / 60
  local refused = refusal(args, queue, tokens_per_s)
  if refused then
    return refused
  end

  tenants.admit(tenant.name, tenant.weight, tenant.max_slots or 0, tokens_per_s)
  local workers = store.records('workers')
  for _, job in ipairs(args.jobs) do
    create(args, queue, job, workers)
  end
  if args.client then
    call('ZADD', own('clients'), now, args.client)
  end
  if idempotency_key then
    call('SET', idempotency_key, cmsgpack.pack({ digest = args.digest, ids = ids }),
      'EX', math.ceil(args.deadline_s) + args.result_ttl_s)
  end
  if backlog.review(queue) then
    fleet.wake_roomiest(args.model) -- even if the tenant was waiting: its earlier jobs may be for a particular worker
  end
  return { ids = ids, created = true }
end
