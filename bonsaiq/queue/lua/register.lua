-- Lists a worker and its model, or with `renew` extends the lease of one that is listed. False asks for more:
-- a renewal must become a registration, or a registration must bring the card.

write_even_if_full()
local worker, model = args.worker, args.model
if args.renew then
  if call('HEXISTS', own('workers'), worker.name) == 0 or call('EXISTS', own('card', worker.model)) == 0 then
    return false
  end
else
  if args.card then
    call('SET', own('card', worker.model), args.card)
  elseif call('EXISTS', own('card', worker.model)) == 0 then
    return false
  end
  call('HSET', own('workers'), worker.name, cmsgpack.pack(worker))
  for field, value in pairs(args.rq_fields) do
    call('HSET', rq('worker', worker.name), field, value)
  end
end

-- `rq info` finds workers through queues, so each is listed under its model's default queue.
local home, key = queue_of(worker.model, 'default'), rq('worker', worker.name)
call('SADD', rq('queues'), home.key)
call('SADD', rq('workers'), key)
call('SADD', rq('workers', home.name), key)
call('HSET', key, 'last_heartbeat', rq_date(), 'state',
  call('EXISTS', own('held', worker.name)) == 1 and 'busy' or call('EXISTS', rq('suspended')) == 1 and 'suspended' or 'idle')
call('EXPIRE', key, math.ceil(worker.lease_s) + 60)

call('ZADD', own('leases'), now + worker.lease_s, worker.name)
call('ZREMRANGEBYSCORE', own('warm', worker.name), '-inf', now)
model.seen = now
call('HSET', own('models'), worker.model, cmsgpack.pack(model))
if not worker.draining then
  call('HSET', own('latest'), model.name, worker.model)
end
return true
