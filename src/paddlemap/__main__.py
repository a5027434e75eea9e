from paddlemap.tools.cli import start

start()
