# What Valkey adds to Lua 5.1, as far as Rouse uses it.
base: lua51
globals:
  KEYS: { property: read-only }
  ARGV: { property: read-only }
  redis.call: { args: [{ type: string }, { type: "...", required: false }] }
  redis.pcall: { args: [{ type: string }, { type: "...", required: false }] }
  redis.acl_check_cmd: { args: [{ type: "..." }] }
  redis.error_reply: { args: [{ type: string }] }
  cjson.null: { property: read-only }
  cjson.decode: { args: [{ type: string }] }
  cjson.encode: { args: [{ type: any }] }
