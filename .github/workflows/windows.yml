name: Windows

on:
  push:
    branches: [main]
    tags: ['v*']
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  ORT_DISABLE_TELEMETRY: '1'

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [windows-2025, windows-11-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 22
          cache: npm
      - run: npm test

  package:
    runs-on: windows-2025
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 22
          cache: npm
      # A step of its own, so that no install script sees the certificate.
      - run: npm run build
      - run: npm run package:win
        env:
          WIN_CSC_LINK: ${{ github.ref_type == 'tag' && secrets.WIN_CSC_LINK || '' }}
          WIN_CSC_KEY_PASSWORD: ${{ github.ref_type == 'tag' && secrets.WIN_CSC_KEY_PASSWORD || '' }}
      - uses: actions/upload-artifact@v5
        with:
          name: windows
          path: release/Stagecoach-*-windows-*
          if-no-files-found: error
          compression-level: 0

  install:
    needs: package
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: windows-2025, arch: x64 }
          - { runner: windows-11-arm, arch: arm64 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    defaults:
      run:
        shell: pwsh
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: windows
      - name: Install
        run: |
          $installer = Get-Item "Stagecoach-*-windows-$env:ARCH-setup.exe"
          $code = (Start-Process $installer.FullName '/S' -Wait -PassThru).ExitCode
          if ($code -ne 0) { throw "The installer ended with $code." }
      - name: Run doctor from the PATH that a new terminal gets
        run: |
          $env:Path = @('Machine', 'User').ForEach({ [Environment]::GetEnvironmentVariable('Path', $_) }) -join ';'
          stagecoach doctor
      - name: Start the app, and uninstall while it runs
        run: |
          $folder = "$env:LOCALAPPDATA\Programs\stagecoach"
          Start-Process "$folder\Stagecoach.exe" '--hidden'
          curl.exe --fail --silent --show-error --retry 30 --retry-delay 1 --retry-connrefused http://127.0.0.1:7878/health
          if ($LASTEXITCODE -ne 0) { throw 'The app did not answer.' }
          Start-Process "$folder\Uninstall Stagecoach.exe" '/S' -Wait
          if (Get-Process Stagecoach -ErrorAction Ignore) { throw 'The app still runs.' }
          if (Test-Path "$folder\resources") { throw 'The program is still there.' }
          if ([Environment]::GetEnvironmentVariable('Path', 'User') -like '*stagecoach*') { throw 'The PATH entry is still there.' }
          if (Test-Path 'HKCU:\Software\Classes\stagecoach') { throw 'Invite links are still registered.' }
          if (-not (Test-Path "$env:LOCALAPPDATA\Stagecoach\home.json")) { throw 'The home folder is gone.' }
