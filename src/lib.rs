//! Exact, lock-free rate limiting.
//!
//! A [`Policy`] says what is allowed, and a limiter says where its state lives.
//!
//! ```
//! use atomic_limiter::{Limiter, Rate, SlidingWindow};
//!
//! let limiter = Limiter::new(SlidingWindow::new(Rate::per_second(6)));
//! match limiter.try_acquire() {
//!     Ok(_) => println!("go ahead"),
//!     Err(denied) => println!("{denied}"),
//! }
//! ```
//!
//! | Policy | Allows |
//! |---|---|
//! | [`TokenBucket`] | an average rate, with bursts |
//! | [`SlidingWindow`] | never more than a count in any period |
//! | [`FixedWindow`] | a count in each minute, day or month: a quota |
//! | [`LeakyBucket`] | evenly spaced requests |
//! | [`SmoothBursty`], [`SmoothWarmingUp`] | what Guava's `RateLimiter` does |
//! | [`AnyPolicy`] | what one of these does, chosen at run time |
//! | a tuple of these | what all of them do |
//!
//! | Feature | Adds |
//! |---|---|
//! | `std` (default) | the system's clocks, waiting, `set_policy`, `reset`, `AnyLimiter`, `ShardedLimiter` and `try_acquire_all`; without it the crate is `no_std` |
//! | `tokio` | the timer for `acquire().await`, `TokioClock`, and async `adapter::ThrottledIo` |
//! | `keyed` | `KeyedLimiter`: a limit per key, in bounded memory |
//! | `serde` | reading and writing rates and policies and, with `std`, a `Snapshot` of a limiter's state |
//! | `calendar` | a `FixedWindow` of days, weeks or months in a time zone |
//! | `futures` | `adapter::ThrottledStream` and `adapter::ThrottledSink` |
//! | `tower` | `adapter::ThrottleLayer`, for clients |
//! | `client` | `tower`, with `with_server_feedback` and `adapter::ServerFeedback`, which read a server's response fields |
//! | `reqwest` | `client` and `tokio`, with `adapter::ThrottleMiddleware` |
//! | `http` | `http::RuleSet`, and `http::RateLimitLayer` for tower servers |
//! | `axum` | `http`, with axum's peer address and original URI |
//! | `actix` | `http`, with `http::actix::RateLimitMiddleware` |
//! | `metrics` | `http`, with counters through the `metrics` crate |
//! | `redis` | `redis::RedisLimiter`: one limit across machines |
#![cfg_attr(not(feature = "std"), no_std)]
#![cfg_attr(not(feature = "keyed"), forbid(unsafe_code))]
#![deny(unsafe_code)]
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]
#![cfg_attr(docsrs, feature(doc_cfg))]

extern crate alloc;

// Each module imports only from those above it.
mod error;
mod outcome;
mod rate;
mod sync;

mod clock;
mod state;

mod algorithm;

mod store;

mod policy;

#[cfg(all(feature = "serde", feature = "std"))]
mod snapshot;

#[cfg(feature = "std")]
mod wait;

mod limiter;

#[cfg(feature = "std")]
pub mod adapter;
#[cfg(feature = "keyed")]
mod keyed;

#[cfg(feature = "redis")]
pub mod redis;

#[cfg(feature = "http")]
pub mod http;

#[cfg(feature = "tokio")]
pub use clock::TokioClock;
pub use clock::{Clock, DefaultClock, ManualClock};
pub use error::ConfigError;
#[cfg(all(feature = "keyed", feature = "serde"))]
pub use keyed::snapshot::KeyedSnapshot;
#[cfg(feature = "keyed")]
pub use keyed::{KeyHandle, KeyHasher, KeyedLimiter, OwnedKeyHandle};
pub use limiter::{Lease, Limiter};
pub use outcome::{Denied, Grant, Status};
pub use policy::{
    AnyPolicy, ConstPolicy, FixedWindow, LeakyBucket, Policy, SlidingWindow, SmoothBursty,
    SmoothWarmingUp, TokenBucket,
};
pub use rate::Rate;
#[cfg(all(feature = "serde", feature = "std"))]
pub use snapshot::Snapshot;
#[cfg(feature = "std")]
pub use {
    clock::{StdClock, Timer},
    limiter::ShardedLimiter,
    limiter::any::AnyLimiter,
    limiter::erased::{RateLimiter, SyncRateLimiter},
    limiter::multi::{acquire_all, acquire_all_iter, try_acquire_all, try_acquire_all_iter},
    outcome::ServerStatus,
    policy::AdjustablePolicy,
};

/// Compiles the examples in the manual.
#[cfg(all(
    doctest,
    feature = "axum",
    feature = "calendar",
    feature = "futures",
    feature = "reqwest"
))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/policies.md")]
#[doc = include_str!("../docs/waiting.md")]
#[doc = include_str!("../docs/clients.md")]
#[doc = include_str!("../docs/keys.md")]
#[doc = include_str!("../docs/migrating.md")]
struct Manual;
