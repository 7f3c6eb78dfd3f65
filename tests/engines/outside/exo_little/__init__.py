from exo_jupyter.plugins.declaration import EngineDeclaration

ENGINE = EngineDeclaration(
    summary="a plain Llama in NumPy",
    engine="exo_little.engine:LittleEngine",
    survey="exo_little.engine:survey",
)
