-- Queues all of a request's jobs or none. Repeating the call changes nothing.

local affinity, backlog, fleet = require('lib.affinity'), require('lib.backlog'), require('lib.fleet')
local keys, rq, store, tenants = require('lib.keys'), require('lib.rq'), require('lib.store'), require('lib.tenants')
local limits, requests = require('policy.limits'), require('lib.requests')
local call, own, now = redis.call, keys.own, store.now

-- The first release fails a job that has fields unknown to it. It reads `need`, and so neither claims nor moves ours.
local UNMEETABLE = '1e15'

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
  elseif args.shared and not requests.fits(args.jobs[1].id, queue, args.room_bytes) then
    return { refused = 'room' }
  elseif overdrawn_s > 0 then
    return { refused = 'rate', retry_after_s = overdrawn_s }
  end
end

-- The answer for an idempotency key that is in use. One is free again once a job of it is gone, as after `rq empty`.
local function earlier_answer(key, digest)
  local packed = call('GET', key)
  local earlier = packed and cmsgpack.unpack(packed)
  for _, id in ipairs(earlier and earlier.ids or {}) do
    if call('EXISTS', keys.rq('job', id)) == 0 then
      return nil
    end
  end
  return earlier and (earlier.digest == digest and { ids = earlier.ids, created = false } or { refused = 'conflict' })
end

-- A function that gives the worker that has read most of a job's prompt, and how many blocks. Choices share the answer.
local function warmth_finder(model)
  local known = {}
  return function(job)
    local name = job.need .. ' ' .. (job.prefixes_at or job.prefixes)
    known[name] = known[name] or {
      affinity.warmest_worker(model, requests.prefixes(job.id, job.prefixes, job.prefixes_at), job.need),
    }
    return known[name][1], known[name][2]
  end
end

local function create(args, queue, job, find_warmth)
  local warmest, blocks = find_warmth(job)
  local fields, flexible = {}, job.flexible and job.need or nil
  for name, value in pairs({
    created = now, queued_at = now, context = job.need, need = UNMEETABLE, prompt_tokens = job.prompt_tokens,
    spans = job.spans, flexible = flexible, prefixes = job.prefixes, prefixes_at = job.prefixes_at,
    warmest = warmest, warmest_blocks = warmest and blocks, idempotency = args.idempotency, client = args.client,
    unstored = not args.store and 1 or nil, key_id = args.key_id, sibling = job.sibling,
  }) do
    fields[#fields + 1], fields[#fields + 2] = name, value
  end
  rq.create_job(job.id, queue, job.kind, job.data, args.result_ttl_s)
  call('HSET', keys.rq('job', job.id), unpack(fields))
  if warmest then
    call('ZADD', own('expected', warmest), blocks, job.id)
    fleet.wake(warmest)
  end
  if args.client then
    call('SADD', own('attached', args.client), job.id)
  end
  if args.key_id then
    call('SADD', own('keyed', args.key_id), job.id)
  end
  backlog.push({
    id = job.id, queue = queue, tokens = 0, need = job.need, prompt_tokens = job.prompt_tokens, flexible = flexible,
    client = args.client,
  }, 'RPUSH')
  call('ZADD', own('jobs', queue.tenant), call('HINCRBY', own('tenant', queue.tenant), 'serial', 1), job.id)
  call('ZADD', own('due'), now + args.deadline_s, queue.tenant .. ' ' .. job.id)
end

return function(args)
  call('PUBLISH', keys.rq('probe'), '') -- without the right to channels, its client would wait in vain
  local tenant, ids = args.tenant, {}
  for i, job in ipairs(args.jobs) do
    ids[i] = job.id
  end
  if call('EXISTS', keys.rq('job', ids[1])) == 1 then
    return { ids = ids, created = true }
  end
  local idempotency_key = args.idempotency and own('idempotency', tenant.name, args.idempotency)
  local queue, tokens_per_s = keys.queue(args.model, tenant.name, args.background), (tenant.tokens_per_minute or 0) / 60
  local answer = idempotency_key and earlier_answer(idempotency_key, args.digest) or refusal(args, queue, tokens_per_s)
    or args.shared and not requests.keep(ids, queue) and { refused = 'lost' }
  if answer then
    if args.shared then
      requests.discard(ids[1])
    end
    return answer
  end

  tenants.admit(tenant.name, tenant.weight, tenant.max_slots or 0, tokens_per_s)
  local find_warmth = warmth_finder(args.model)
  for i, job in ipairs(args.jobs) do
    job.sibling = (i - 1) % args.choices > 0 and 'choice' or (i > 1 or args.continued) and 'prompt' or nil
    create(args, queue, job, find_warmth)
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
