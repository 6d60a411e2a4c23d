//! The crate, used as its users use it.
#![cfg(feature = "std")]

#[cfg(all(feature = "futures", feature = "tokio", feature = "tower"))]
mod adapters;
#[cfg(all(feature = "futures", feature = "keyed", feature = "tokio", feature = "tower"))]
mod any_limiter;
mod any_policy;
#[cfg(feature = "tokio")]
mod bandwidth;
#[cfg(all(feature = "keyed", feature = "reqwest"))]
mod clients;
#[cfg(all(feature = "calendar", feature = "keyed", feature = "serde"))]
mod fixed_window;
mod guarantees;
mod guava;
#[cfg(feature = "axum")]
mod http;
#[cfg(feature = "axum")]
mod http_fields;
#[cfg(feature = "axum")]
mod http_gateway;
#[cfg(feature = "axum")]
mod http_lifecycle;
#[cfg(feature = "axum")]
mod http_paths;
#[cfg(all(feature = "actix", feature = "axum"))]
mod http_sockets;
#[cfg(feature = "keyed")]
mod joint_model;
#[cfg(feature = "keyed")]
mod keyed;
#[cfg(feature = "keyed")]
mod keyed_changes;
#[cfg(feature = "keyed")]
mod keyed_plans;
mod large_windows;
mod multi;
mod rate;
#[cfg(all(feature = "actix", feature = "axum", feature = "redis", unix))]
mod redis;
mod reference;
mod reset;
#[cfg(feature = "client")]
mod response_fields;
#[cfg(feature = "keyed")]
mod server_status;
mod settlement;
mod sharded;
#[cfg(all(feature = "keyed", feature = "serde"))]
mod snapshots;
mod support;
mod threads;
mod untimed;
mod waiting;
mod window_changes;
