//! The manual says what the code does.

mod guides;
mod imports;
