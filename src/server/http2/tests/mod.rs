mod rewriting;
mod shedding;
