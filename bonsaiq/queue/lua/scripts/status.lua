-- Describes the jobs `ids`, or else a page of the tenant's jobs, newest first. Can also cancel or erase them.

local fleet, store, transitions = require('lib.fleet'), require('lib.store'), require('lib.transitions')
local ledger = require('lib.ledger')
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

-- A search of a long list is slow, and in a page the next job mostly stands just before the last one.
local function place_of(job, last_places)
  local key = job.queue.key
  local guess = (last_places[key] or 0) - 1
  last_places[key] = guess >= 0 and call('LINDEX', key, guess) == job.id and guess or call('LPOS', key, job.id) or nil
  return last_places[key]
end

local function describe(job, last_places)
  local f = call('HMGET', job.key, 'created', 'progress', 'final', 'key_id')
  local status = job.ended or job.execution and 'running' or 'queued'
  return {
    id = job.id, status = status, fingerprint = job.queue.model, model = fleet.name_of(job.queue.model),
    background = job.queue.background, worker = job.worker or nil, parked = job.parked and not job.ended,
    place = status == 'queued' and place_of(job, last_places) or nil,
    obstacle = status == 'queued' and fleet.obstacle(job) or nil,
    prompt_tokens = job.ended and status ~= 'finished' and ledger.prompt_read(job) or job.prompt_tokens,
    key_id = f[4] or nil, tokens = job.tokens, created = tonumber(f[1]) or store.now,
    progress = f[2] or nil, final = f[3] or nil,
  }
end

return function(args)
  local ids, cursor, described, last_places, canceled = args.ids, nil, {}, {}, 0
  if not ids then
    ids, cursor = page_of(args.tenant, args.limit, args.cursor)
  end
  if args.cancel then
    store.write_even_if_full()
  end
  for _, id in ipairs(ids) do
    local job = transitions.tenants_job(args.tenant, id)
    if job then
      if args.cancel and not job.ended then
        transitions.fail(job, 'canceled', 'The job was canceled.')
        canceled = canceled + 1
      end
      described[#described + 1] = describe(job, last_places)
      if args.erase then
        transitions.erase(job)
      end
    end
  end
  return { jobs = described, cursor = cursor, canceled = canceled }
end
