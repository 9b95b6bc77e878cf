"""The one bridge from JAX programs to compiled CPU code, and the tools that such code is written with."""
