//! `calendar.rs` without the `calendar` feature, where no calendar can exist.

#[derive(Debug, PartialEq)]
pub enum Calendar {}

impl Calendar {
    pub fn get_zone_name(&self) -> &str {
        match *self {}
    }

    #[inline(always)]
    pub fn get_current(&self, _: u64) -> (u64, u64) {
        match *self {}
    }

    #[inline(always)]
    pub fn get_index(&self, _: u64) -> u64 {
        match *self {}
    }

    #[inline(always)]
    pub fn get_start(&self, _: u64) -> u64 {
        match *self {}
    }
}
