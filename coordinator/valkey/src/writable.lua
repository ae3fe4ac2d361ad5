#!lua
-- Fails if the server would refuse to store a lease. server_check.rs sends this script, which
-- changes nothing. The line above declares a script that may write, and a server that is full or
-- refuses writes will not run one. The loop checks that the user's ACL allows each command.
local key = 'rouse:v1:{check}:lease'
for _, command in ipairs({
  { 'evalsha', 'sha', '1', key },
  { 'get', key },
  { 'set', key, '' },
  { 'del', key },
  { 'pttl', key },
  { 'time' },
  { 'ssubscribe', 'rouse:v1:{check}:notices' },
  { 'spublish', 'rouse:v1:{check}:notices', '' },
  { 'pubsub', 'shardnumsub' },
}) do
  if not redis.acl_check_cmd(unpack(command)) then
    return redis.error_reply('NOPERM ' .. table.concat(command, ' '))
  end
end
return 1
