FROM python:3.11.14-slim-bookworm

# For packages that come as source, and for the kernels that Triton builds on a GPU.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
RUN python -m venv /opt/venv \
    && pip install --no-cache-dir --disable-pip-version-check uv==0.13.15

# The dependencies come first, so that a change to the code does not install them again.
WORKDIR /opt/rollstream
COPY pyproject.toml constraints.txt ./
# PyTorch's own index has a far smaller build for a CPU, but not every network reaches it. The
# default build, which an empty value asks for, has CUDA.
ARG TORCH_BACKEND=cpu
RUN add="uv pip install -c constraints.txt -r pyproject.toml --extra hub --extra s3"; \
    { [ -n "$TORCH_BACKEND" ] && UV_HTTP_RETRIES=1 $add --torch-backend "$TORCH_BACKEND"; } || $add

# What your rewards and agents import. The example agents need openai.
ARG PACKAGES=openai
RUN uv pip install -c constraints.txt $PACKAGES

# rollstream/ holds links to the folders beside it.
COPY . ./
RUN uv pip install --no-deps .

# A new volume takes the owner of the folder that it covers.
RUN useradd --uid 1000 --create-home rollstream \
    && install -d -o rollstream -g rollstream /data /models /logins
USER 1000:1000
WORKDIR /project
ENV HF_HOME=/models HF_HUB_DISABLE_TELEMETRY=1 PYTHONUNBUFFERED=1 \
    ROLLSTREAM_CURRENT_RUN=/data/current ROLLSTREAM_HEALTH_FILE=/tmp/healthy
# -P keeps the mounted checkout from shadowing the installed package.
ENTRYPOINT ["python", "-P", "-m", "rollstream.cli.compose"]
