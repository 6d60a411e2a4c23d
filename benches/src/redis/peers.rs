//! Scripts that make one decision in each call, on the server's clock. Each returns 1 for a grant.

use std::sync::Arc;

use atomic_limiter::Rate;
use redis::aio::MultiplexedConnection;

const BUCKET: &str = "local time = redis.call('TIME')
local now, count, period = time[1] * 1000000 + time[2], tonumber(ARGV[1]), tonumber(ARGV[2])
local full_at = math.max(tonumber(redis.call('GET', KEYS[1])) or 0, now) + period / count
if full_at - now > period then return 0 end
redis.call('SET', KEYS[1], full_at, 'PX', math.ceil((full_at - now) / 1000) + 1)
return 1";

const SLIDING_WINDOW: &str = "local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now - ARGV[2])
local used = redis.call('ZCARD', KEYS[1])
if used >= tonumber(ARGV[1]) then return 0 end
redis.call('ZADD', KEYS[1], now, time[1] .. time[2] .. ':' .. used)
redis.call('PEXPIRE', KEYS[1], ARGV[2] / 1000)
return 1";

const FIXED_WINDOW: &str = "local used = tonumber(redis.call('GET', KEYS[1])) or 0
if used >= tonumber(ARGV[1]) then return 0 end
redis.call('INCR', KEYS[1])
if used == 0 then
  local time, period = redis.call('TIME'), ARGV[2] / 1000
  redis.call('PEXPIRE', KEYS[1], period - math.floor(time[1] * 1000 + time[2] / 1000) % period)
end
return 1";

pub struct Peer {
    pub name: &'static str,
    source: &'static str,
    rate: Option<Rate>,
}

#[derive(Clone)]
pub struct PeerClient {
    connection: MultiplexedConnection,
    script: Arc<redis::Script>,
    prefix: String,
    arguments: Vec<u64>,
}

impl Peer {
    pub const INCREMENT: Self =
        Self { name: "INCR script", source: "return redis.call('INCR', KEYS[1])", rate: None };

    pub fn create_bucket(rate: Rate) -> Self {
        Self { name: "bucket script", source: BUCKET, rate: Some(rate) }
    }

    pub fn create_sliding_window(rate: Rate) -> Self {
        Self { name: "sorted-set script", source: SLIDING_WINDOW, rate: Some(rate) }
    }

    pub fn create_fixed_window(rate: Rate) -> Self {
        Self { name: "counter script", source: FIXED_WINDOW, rate: Some(rate) }
    }

    pub async fn connect_client(&self, url: &str, label: &str) -> PeerClient {
        let info = redis::IntoConnectionInfo::into_connection_info(url).unwrap();
        let tcp_settings = info.tcp_settings().clone().set_nodelay(true);
        let client = redis::Client::open(info.set_tcp_settings(tcp_settings)).unwrap();
        let list_arguments = |rate: &Rate| [rate.count(), rate.period().as_micros() as u64];
        PeerClient {
            connection: client.get_multiplexed_async_connection().await.unwrap(),
            script: Arc::new(redis::Script::new(self.source)),
            prefix: format!("{}:{}:", &self.name[..4], label.len()),
            arguments: self.rate.iter().flat_map(list_arguments).collect(),
        }
    }
}

impl PeerClient {
    pub async fn decide_request(&mut self, key: &str) -> bool {
        let mut invocation = self.script.key([&self.prefix, key].concat());
        invocation.arg(&self.arguments).invoke_async::<u64>(&mut self.connection).await.unwrap() > 0
    }
}
