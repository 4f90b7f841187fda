-- Describes the jobs `ids`, after cancelling them if asked, or else a page of the tenant's jobs, newest first.

local store, transitions = require('lib.store'), require('lib.transitions')
local call, own = redis.call, require('lib.keys').own

local function page_of(tenant, limit, cursor)
  local ids = {}
  local page = call('ZREVRANGEBYSCORE', own('jobs', tenant), cursor and '(' .. cursor or '+inf', '-inf',
    'WITHSCORES', 'LIMIT', 0, limit + 1)
  for i = 1, math.min(#page / 2, limit) do
    ids[i] = page[2 * i - 1]
  end
  return ids, #page / 2 > limit and page[2 * limit] or nil
end

local function describe(job)
  local f = call('HMGET', job.key, 'created', 'started', 'progress', 'final')
  local model = store.record('models', job.queue.model)
  local status = job.ended or job.execution and 'running' or 'queued'
  return {
    id = job.id, status = status, fingerprint = job.queue.model, model = model and model.name or job.queue.model,
    background = job.queue.background, worker = job.worker or nil, parked = job.parked and not job.ended,
    place = status == 'queued' and call('LPOS', job.queue.key, job.id) or nil,
    prompt_tokens = job.prompt_tokens, tokens = job.tokens, created = tonumber(f[1]) or store.now,
    started = tonumber(f[2]), progress = f[3] or nil, final = f[4] or nil,
  }
end

return function(args)
  local ids, cursor, described = args.ids, nil, {}
  if not ids then
    ids, cursor = page_of(args.tenant, args.limit, args.cursor)
  end
  for _, id in ipairs(ids) do
    local job = transitions.tenants_job(args.tenant, id)
    if job and args.cancel and not job.ended then
      store.write_even_if_full()
      transitions.fail(job, 'canceled', 'The job was canceled.')
    end
    described[#described + 1] = job and describe(job)
  end
  return { jobs = described, cursor = cursor }
end
