-- Describes the jobs `ids`, after cancelling them if asked, or else a page of the tenant's jobs, newest first.

local ids, cursor = args.ids, nil
if not ids then
  ids = {}
  local page = call('ZREVRANGEBYSCORE', own('jobs', args.tenant), args.cursor and '(' .. args.cursor or '+inf', '-inf',
    'WITHSCORES', 'LIMIT', 0, args.limit + 1)
  for i = 1, math.min(#page / 2, args.limit) do
    ids[i] = page[2 * i - 1]
  end
  cursor = #page / 2 > args.limit and page[2 * args.limit] or nil
end

local jobs = {}
for _, id in ipairs(ids) do
  local job = tenants_job(args.tenant, id)
  if job then
    if args.cancel and not job.ended then
      write_even_if_full()
      fail(job, 'canceled', 'The job was canceled.')
    end
    local f = call('HMGET', job.key, 'created', 'started', 'progress', 'final')
    local model = load_record('models', job.queue.model)
    local status = job.ended or job.execution and 'running' or 'queued'
    jobs[#jobs + 1] = {
      id = id, status = status, fingerprint = job.queue.model, model = model and model.name or job.queue.model,
      background = job.queue.background, worker = job.worker or nil, parked = job.parked and not job.ended,
      place = status == 'queued' and call('LPOS', job.queue.key, id) or nil,
      prompt_tokens = job.prompt_tokens, tokens = job.tokens, created = tonumber(f[1]) or now,
      started = tonumber(f[2]), progress = f[3] or nil, final = f[4] or nil,
    }
  end
end
return { jobs = jobs, cursor = cursor }
