-- The stored side of fairness: counters, floors, and the lists of who waits.
-- A group is those who compete: a pool's accounts, or one account's users in a pool.

local fairness, tenants = require('policy.fairness'), require('lib.tenants')
local call, own = redis.call, require('lib.keys').own

local shares = {}

-- Among a group's counters, where it is nobody's name.
local FLOOR = '*'
-- A step asks for these many times, and a call to Redis costs far more than a table. Nothing else runs meanwhile.
local groups, members_by_queue = {}, {}

local function users_of(pool, account)
  return pool .. '/' .. account
end

local function member_of(group_name, name, weight)
  local group = groups[group_name]
    or { counters = own('counters', group_name), waiting = own('waiting', group_name), stored = {} }
  groups[group_name] = group
  if not group.stored[name] then
    local f = call('HMGET', group.counters, name, FLOOR)
    group.stored[name], group.stored[FLOOR] = tonumber(f[1]) or -math.huge, tonumber(f[2]) or 0
  end
  return { group = group, name = name, weight = weight }
end

-- The queue's place in its two groups.
local function memberships(queue)
  members_by_queue[queue.name] = members_by_queue[queue.name] or {
    member_of(queue.pool, queue.account, tenants.load(queue.tenant).weight),
    member_of(users_of(queue.pool, queue.account), queue.tenant, 1),
  }
  return members_by_queue[queue.name]
end

local function raise(group, name, value)
  if value > group.stored[name] then
    group.stored[name] = value
    call('HSET', group.counters, name, value)
  end
end

local function counter(member)
  return fairness.counter(member.group.stored[member.name], member.group.stored[FLOOR], member.weight)
end

local function size(group)
  return call('HLEN', own('counters', group)) - call('HEXISTS', own('counters', group), FLOOR)
end

-- As the policy takes it.
function shares.standing(queue)
  local account, user = unpack(memberships(queue))
  return {
    queue = queue, account = queue.account, weight = account.weight, counter = counter(account),
    user_counter = counter(user), user_floor = user.group.stored[FLOOR],
  }
end

function shares.charge(queue, prompt_tokens, reply_tokens)
  for _, member in ipairs(memberships(queue)) do
    local group, name = member.group, member.name
    raise(group, name,
      fairness.charged(group.stored[name], group.stored[FLOOR], member.weight, prompt_tokens, reply_tokens))
    call('ZADD', group.waiting, 'XX', counter(member), name)
  end
end

-- True if the tenant was not waiting before.
function shares.list(queue)
  local added
  for _, member in ipairs(memberships(queue)) do
    raise(member.group, member.name, counter(member))
    added = call('ZADD', member.group.waiting, counter(member), member.name)
  end
  return added == 1
end

function shares.unlist(queue)
  local users = own('waiting', users_of(queue.pool, queue.account))
  call('ZREM', users, queue.tenant)
  if call('EXISTS', users) == 0 then
    -- The first release lists tenants here. One that stayed would hold the floor down.
    call('ZREM', own('waiting', queue.pool), queue.account, queue.tenant)
  end
end

-- Those who wait with a counter of at most `ceiling`, lowest first: the pool's accounts, or one account's tenants.
function shares.waiting(pool, account, ceiling, limit)
  return call('ZRANGEBYSCORE', own('waiting', account and users_of(pool, account) or pool), '-inf',
    ceiling == math.huge and '+inf' or ceiling, 'LIMIT', 0, limit)
end

-- Whether no other account has jobs or results in the queue's pool.
function shares.is_only_account(queue)
  return size(queue.pool) <= 1
end

function shares.forget(queue)
  local users = users_of(queue.pool, queue.account)
  call('HDEL', own('counters', users), queue.tenant)
  if size(users) == 0 then
    call('DEL', own('counters', users))
    call('HDEL', own('counters', queue.pool), queue.account)
  end
end

-- The queue's turn has come, so whoever waits below it has nothing that this worker can run.
function shares.lift_floors_to(queue)
  for _, member in ipairs(memberships(queue)) do
    raise(member.group, FLOOR, counter(member))
  end
end

local function counters_by_group(jobs, pick)
  local found = {}
  for _, job in ipairs(jobs) do
    for _, member in ipairs(memberships(job.queue)) do
      found[member.group] = pick(found[member.group] or counter(member), counter(member))
    end
  end
  return found
end

-- A floor follows the lowest who wants a slot. While nobody does, service is free: it follows the highest.
function shares.advance_floors(served, parked)
  local lowest_parked = counters_by_group(parked, math.min)
  for group, highest in pairs(counters_by_group(served, math.max)) do
    local lowest_queued = tonumber(call('ZRANGE', group.waiting, 0, 0, 'WITHSCORES')[2])
    local lowest = math.min(lowest_queued or math.huge, lowest_parked[group] or math.huge)
    raise(group, FLOOR, lowest < math.huge and lowest or highest)
  end
end

return shares
