//! This program's ends of its links to Python: the script that started it, and the workers that it starts.

pub mod demonstrations;
pub mod script;
pub mod torch;
pub mod tracer;
