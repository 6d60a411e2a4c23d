#![doc = include_str!("../../docs/redis.md")]

pub(crate) mod backend;
mod batch;
mod cache;
mod call;
mod connection;
mod driver;
mod encoding;
mod error;
mod fallback;
mod handle;
mod health;
pub(crate) mod keys;
mod limiter;
mod node;
mod operations;
pub(crate) mod policy;
mod prefetch;
mod queued;
mod report;
pub(crate) mod reservation;
mod router;
mod script;
mod server;
mod store;
mod url;

pub use error::ConnectionError;
pub use handle::RedisKeyHandle;
pub use limiter::{RedisLimiter, RedisPolicy};
pub use server::{Fallback, Server};
