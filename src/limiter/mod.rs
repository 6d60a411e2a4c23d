//! Who asks: the in-process front ends, and what they share with a key's handle.

#[cfg(feature = "std")]
pub mod any;
mod direct;
#[cfg(feature = "std")]
pub mod erased;
mod lease;
pub mod limit;
mod methods;
#[cfg(feature = "std")]
pub mod multi;
#[cfg(feature = "std")]
mod sharded;
#[cfg(feature = "std")]
mod thread_index;
#[cfg(feature = "std")]
pub mod waiting;

pub use direct::Limiter;
pub use lease::Lease;
pub(crate) use methods::implement_limiter_methods;
#[cfg(feature = "std")]
pub use sharded::ShardedLimiter;
