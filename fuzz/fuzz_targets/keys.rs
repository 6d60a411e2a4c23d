//! The key table against a plain map.
#![no_main]

#[allow(dead_code)]
#[path = "../../tests/it/reference/mod.rs"]
mod reference;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| reference::keys::check_table(bytes));
