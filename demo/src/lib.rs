//! A small platform whose actors sleep when idle, and a tour of Rouse in front of it.

pub mod client;
pub mod deployment;
pub mod hello;
pub mod platform;
pub mod stack;
pub mod tour;
