#![doc = include_str!("../../docs/redis.md")]

pub(crate) mod backend;
mod batch;
mod cache;
mod connection;
mod encoding;
mod fallback;
mod handle;
pub(crate) mod keys;
mod limiter;
pub(crate) mod operations;
mod router;
mod script;
mod server;

pub use handle::RedisKeyHandle;
pub use limiter::{RedisLimiter, RedisPolicy};
pub use server::{Fallback, Server};
