-- Redis runs Lua 5.1. bonsaiq/queue/bundle.py supplies `require`.
std = 'lua51'
max_line_length = 120
include_files = { 'bonsaiq/queue/lua' }

-- The policy is pure: it is given no way to reach Redis.
local in_redis = { read_globals = { 'redis', 'cmsgpack' } }
files['bonsaiq/queue/lua/lib'] = in_redis
files['bonsaiq/queue/lua/scripts'] = in_redis
