//! Reservations through a real Envoy, and for direct callers.

mod direct;
mod envoy;
mod faults;

mod upstream;
