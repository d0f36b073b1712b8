@"%~dp0..\resources\node\node.exe" "%~dp0..\resources\app\dist\main\cli\main.js" %*
